from harness.engine.logs import cause

LOG = """\
(APIServer pid=1) WARNING 01-02 03:04:05 [utils.py:1] This can cause errors like `OSError: Too many open files`
(EngineCore pid=2) ERROR 01-02 03:04:06 [core.py:2]     assert job.is_store
(EngineCore pid=2) ERROR 01-02 03:04:06 [core.py:2] AssertionError
(APIServer pid=1) ERROR 01-02 03:04:06 [llm.py:3] EngineDeadError: EngineCore encountered an issue.
"""


def test_a_failed_assertion_is_the_cause_and_a_warning_is_not():
    assert cause(LOG) == "AssertionError: assert job.is_store"
