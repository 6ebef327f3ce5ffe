"""Released names that their module no longer has. By today's module: the old name, and today's `module:name`."""

MOVED_NAMES: dict[str, dict[str, str]] = {
    "harness.core.evidence": {
        "Exam": "harness.core.evidence:QuestionSet",
        "Wave": "harness.core.evidence:ProbeBatch",
        "WaveResult": "harness.core.evidence:ProbeBatchResult",
    },
    "harness.engine.logs": {"TAIL_LINES": "harness.util.text:TAIL_LINES", "tail": "harness.util.text:last_lines"},
    "harness.engine.preflight": {"Answer": "harness.engine.preflight:BackendAnswer"},
    "harness.sweep.plan": {"Plan": "harness.sweep.plan:SweepPlan"},
    "harness.sweep.workers.job_spec": {"Brief": "harness.sweep.workers.job_spec:JobSpec"},
}
