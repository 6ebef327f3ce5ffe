import os
import subprocess
import sys

from harness.engine.launchers import SET_BY_IMPORTS

TWO_REQUESTS = """
from harness.core.serve_command import ServeCommand
from harness.engine.launchers import Launchers

with Launchers(fork=False) as launchers:
    early, _ = launchers.launcher_for(ServeCommand("model", (), {}))

    import lm_eval.tasks
    import lm_eval.api.task
    import harness.sweep.main

    late, _ = launchers.launcher_for(ServeCommand("model", (), {}))
    other, _ = launchers.launcher_for(ServeCommand("model", (), {"KMP_DUPLICATE_LIB_OK": "False"}))
    print(late is early, other is early)
"""


def test_the_launcher_started_before_our_imports_is_the_one_that_is_used():
    env = {name: value for name, value in os.environ.items() if name not in SET_BY_IMPORTS}
    done = subprocess.run([sys.executable, "-c", TWO_REQUESTS], env=env, capture_output=True, text=True)
    assert done.stdout.split() == ["True", "False"], done.stderr
