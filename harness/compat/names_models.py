"""Released names that their module no longer has. By today's module: the old name, and today's `module:name`."""

_RETIRED = (
    "FULL_LAYERS",
    "OTHER_CACHE_KEY",
    "STATE_ELEMENTS",
    "STATE_LAYERS",
    "WINDOWED_LAYERS",
    "cache_shape",
    "default_dtype",
)
MOVED_NAMES: dict[str, dict[str, str]] = {
    "harness.models.shapes": {name: f"harness.compat.retired_models:{name}" for name in _RETIRED},
}
