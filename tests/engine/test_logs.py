from harness.engine.logs import cause, failed_worker

LOG = """\
(APIServer pid=1) WARNING 01-02 03:04:05 [utils.py:1] This can cause errors like `OSError: Too many open files`
(EngineCore pid=2) ERROR 01-02 03:04:06 [core.py:2]     assert job.is_store
(EngineCore pid=2) ERROR 01-02 03:04:06 [core.py:2] AssertionError
(APIServer pid=1) ERROR 01-02 03:04:06 [llm.py:3] EngineDeadError: EngineCore encountered an issue.
"""


def test_a_failed_assertion_is_the_cause_and_a_warning_is_not():
    assert cause(LOG) == "AssertionError: assert job.is_store"


def test_of_several_workers_the_first_error_and_its_worker_are_named():
    log = (
        "(Worker_PP0 pid=2) ERROR 01-02 03:04:05 [nixl.py:1] RuntimeError: a load failed, and was recomputed\n"
        "(Worker_PP1 pid=3) ERROR 01-02 03:04:06 [executor.py:1] WorkerProc hit an exception.\n"
        "(Worker_PP1 pid=3) ERROR 01-02 03:04:06 [executor.py:1] IndexError: out of range\n"
        "(Worker_PP0 pid=2) ERROR 01-02 03:04:07 [executor.py:1] KeyError: 'cmpl-1'\n"
    )
    assert (failed_worker(log), cause(log)) == ("Worker_PP1", "IndexError: out of range")
