"""Released names that their module no longer has. By today's module: the old name, and today's `module:name`."""

MOVED_NAMES: dict[str, dict[str, str]] = {
    "harness.core.evidence": {
        "Exam": "harness.core.evidence:QuestionSet",
        "Wave": "harness.core.evidence:ProbeBatch",
        "WaveResult": "harness.core.evidence:ProbeBatchResult",
    },
    "harness.diagnose.search.reduce": {"T": "harness.util.minimise:T"},
    "harness.engine.logs": {"TAIL_LINES": "harness.util.text:TAIL_LINES", "tail": "harness.util.text:last_lines"},
    "harness.engine.preflight": {"Answer": "harness.engine.preflight:BackendAnswer"},
    "harness.measure.probe_plan": {
        "LEDGER": "harness.measure.probe_plan:MARKER_BATCH",
        "LEDGER_LINE_TOKENS": "harness.measure.probe_plan:MARKER_LINE_TOKENS",
        "LEDGER_STOPS": "harness.measure.probe_plan:MARKER_STOPS",
        "RESIDUE": "harness.measure.probe_plan:SINK_BATCH",
        "RESIDUE_TOKENS": "harness.measure.probe_plan:SINK_TOKENS",
    },
    "harness.measure.probes": {
        "FILLER_OUTPUT_TOKENS": "harness.measure.pool_cycle:FILLER_OUTPUT_TOKENS",
        "MAX_FILLERS": "harness.measure.pool_cycle:MAX_FILLERS",
        "RECYCLED": "harness.measure.pool_cycle:RECYCLED",
        "SPACER_BLOCKS": "harness.measure.pool_cycle:SPACER_BLOCKS",
        "WAVES_PER_LAP": "harness.measure.pool_cycle:BATCHES_PER_CYCLE",
    },
    "harness.plugin.preflight": {
        "Kernels": "harness.compat.retired_preflight:Kernels",
        "NEED_KERNELS": "harness.compat.retired_preflight:NEED_KERNELS",
    },
    "harness.store.lm_eval_samples": {
        "require_same_questions": "harness.compat.retired_running:require_same_questions",
    },
    "harness.sweep.plan": {"Plan": "harness.sweep.plan:SweepPlan"},
    "harness.sweep.workers.job_spec": {"Brief": "harness.sweep.workers.job_spec:JobSpec"},
}
