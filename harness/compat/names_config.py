"""Released names that their module no longer has. By today's module: the old name, and `module:name` for today's."""

MOVED_NAMES: dict[str, dict[str, str]] = {}
