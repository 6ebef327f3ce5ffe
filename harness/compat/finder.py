"""An import hook that answers for old paths and names. Engines load it too, so it needs only the standard library."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from harness.compat import names_api, names_config, names_models, names_results, names_running
from harness.compat.old_modules import EMPTY_PACKAGES, MOVED_MODULES

MOVED_NAMES = names_api.MOVED_NAMES | names_config.MOVED_NAMES | names_running.MOVED_NAMES | names_results.MOVED_NAMES
MOVED_NAMES |= names_models.MOVED_NAMES


class _Alias(SourceFileLoader):
    """The old path gives today's module itself, so that patching either patches both."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = import_module(MOVED_MODULES[self.name])


class _WithOldNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        def old_name(name: str) -> Any:
            if name not in MOVED_NAMES[self.name]:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return resolve_name(MOVED_NAMES[self.name][name])

        vars(module)["__getattr__"] = old_name
        super().exec_module(module)


class OldPaths:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in EMPTY_PACKAGES:
            return ModuleSpec(name, None, is_package=True)
        if name in MOVED_MODULES:
            return ModuleSpec(name, _Alias(name, ""))
        spec = PathFinder.find_spec(name, path) if name in MOVED_NAMES else None
        if spec and spec.origin:
            spec.loader = _WithOldNames(name, spec.origin)
        return spec
