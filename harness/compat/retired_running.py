"""Released functions of the store that the product no longer calls."""

from harness.core.evidence import Evidence
from harness.store.lm_eval_samples import (
    LoggedEvidence,
    _prompts_differ,
    _require_same_ids,
    require_same_requests,
    some,
)
from harness.util.errors import UsageError


def require_same_questions(base: Evidence, new: Evidence) -> None:
    """For two results of `read_samples`, which pair only where their prompts are identical."""
    if isinstance(base, LoggedEvidence) and isinstance(new, LoggedEvidence) and base.file and new.file:
        require_same_requests(base.file, new.file)
    before, after = ({sample.id: sample for sample in side.samples} for side in (base, new))
    _require_same_ids(before, after)
    if changed := [doc_id for doc_id, sample in after.items() if sample.prompt_hash != before[doc_id].prompt_hash]:
        raise _prompts_differ(changed)
    old, now = (sorted({name for sample in side.samples for name in sample.correct}) for side in (base, new))
    if old and now and old != now:
        raise UsageError(f"the filters differ: BASE has {some(old)}, NEW has {some(now)}")
