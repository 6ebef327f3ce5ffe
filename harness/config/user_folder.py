"""`--config-dir` as a source of configs for Hydra."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from harness.config.extensions import yaml_files
from harness.config.keys import GROUPS, is_section
from harness.config.presets import GLOBAL, read_preset
from harness.util.errors import UsageError
from harness.util.files import find_file, read_text
from harness.util.yaml_file import MAX_YAML_BYTES, YAML_SUFFIXES

HEADER = re.compile(r"\A(?:\s*(?:#.*|---)\n)*?\s*#\s*@package\s+(\S+)", re.IGNORECASE)


def _package(path: Path, group: str) -> str | None:
    """From Hydra's `# @package` header. An experiment, a platform and a launcher are global without one."""
    header = HEADER.match(read_text(path, MAX_YAML_BYTES))
    if not header:
        return GLOBAL if group in GROUPS and not is_section(group) else None
    package = header[1].lower()
    if group in GROUPS and package != GLOBAL and not is_section(package):
        raise UsageError(f"{path}, line 1: its header should be `# @package {GLOBAL}`")
    return package


class UserSource(ConfigSource):
    """Unlike Hydra's own source of files, it takes names in any letter case, and `.yml`."""

    @staticmethod
    def scheme() -> str:
        return "kvharness"

    def _folder(self, group: str) -> Path:
        folder = Path(unquote(self.path, errors="surrogateescape"))
        for name in filter(None, group.split("/")):
            folder = find_file(folder, name)
        return folder

    def _file(self, config_path: str) -> Path:
        group, _, name = config_path.removesuffix(".yaml").rpartition("/")
        return find_file(self._folder(group), *(name + suffix for suffix in YAML_SUFFIXES))

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        *groups, _ = config_path.split("/")
        package = _package(path, groups[0])
        values = read_preset(path, package or ".".join(groups))
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(values), {"package": package})

    def available(self) -> bool:
        return self.is_group("")

    def is_group(self, config_path: str) -> bool:
        return self._folder(config_path).is_dir()

    def is_config(self, config_path: str) -> bool:
        """Only files in a group count: config.yaml and the schema are ours."""
        return "/" in config_path.lstrip("/") and self._file(config_path).is_file()

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if results_filter is ObjectType.GROUP:
            return []
        return sorted(yaml_files(config_path, [self._folder("")]))


class _SearchFirst(SearchPathPlugin):
    folder: Path | None = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.folder:
            address = quote(str(self.folder), errors="surrogateescape")
            search_path.prepend("--config-dir", f"{UserSource.scheme()}://{address}", anchor="main")


@contextmanager
def searched_first(folder: Path | None) -> Iterator[None]:
    """While Hydra is initialised inside, a file in `folder` hides a shipped one of the same name."""
    if folder:
        Plugins.instance().register(UserSource)
        Plugins.instance().register(_SearchFirst)
    _SearchFirst.folder = folder
    try:
        yield
    finally:
        _SearchFirst.folder = None
