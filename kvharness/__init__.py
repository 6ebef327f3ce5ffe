"""Accuracy-regression benchmarking for vLLM's paged KV cache. docs/api.md describes these names.

Each name is imported at its first use: pytest loads this package, for its plugin, in every test run.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.api.check import check as check
    from harness.api.compare import compare as compare
    from harness.api.diagnose import diagnose as diagnose
    from harness.api.history import history as history
    from harness.api.plan import plan as plan
    from harness.api.result import Result as Result
    from harness.api.runs import load_run as load_run
    from harness.api.sweep import sweep as sweep
    from harness.api.tracer import tracer as tracer
    from harness.api.verify import verify as verify
    from harness.util.errors import UsageError as UsageError
else:
    from importlib import import_module

    _MODULES = {
        "check": "harness.api.check",
        "compare": "harness.api.compare",
        "diagnose": "harness.api.diagnose",
        "history": "harness.api.history",
        "plan": "harness.api.plan",
        "Result": "harness.api.result",
        "load_run": "harness.api.runs",
        "sweep": "harness.api.sweep",
        "tracer": "harness.api.tracer",
        "verify": "harness.api.verify",
        "UsageError": "harness.util.errors",
    }
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module 'kvharness' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)

    def __dir__():
        return __all__
