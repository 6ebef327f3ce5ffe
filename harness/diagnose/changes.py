"""The flags and variables that take one thing away from an engine."""

import json
from contextlib import suppress
from typing import Any

from harness.core.serve_command import ServeCommand, Settings, flag_value, settings_of, with_settings
from harness.diagnose.search.trials import Change, Feature, SmallPool
from harness.plugin.settings import PADDING

OVERRIDES = "--hf-overrides"
WINDOW_KEYS = ("sliding_window", "layer_types", "use_sliding_window")
SIZE_FLAGS = {
    Feature.SPLIT: "--block-size",
    Feature.CHUNKS: "--max-num-batched-tokens",
    Feature.WIDE_BATCHES: "--max-num-seqs",
}


def _set(settings: Settings, flag: str, *values: object) -> None:
    settings[flag] = (flag, *map(str, values))


def _take_overrides(settings: Settings) -> dict[str, Any]:
    """Removes them from the settings. vLLM does not merge `--hf-overrides.key value` into `--hf-overrides JSON`."""
    overrides: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        overrides.update(json.loads(flag_value(settings, OVERRIDES) or "{}"))
    settings.pop(OVERRIDES, None)
    for flag in [flag for flag in settings if flag.startswith(f"{OVERRIDES}.") and flag.count(".") == 1]:
        value = flag_value(settings, flag) or ""
        key = settings.pop(flag)[0].partition("=")[0].partition(".")[2]
        overrides[key] = value
        with suppress(ValueError):
            overrides[key] = json.loads(value)
    return overrides


def _change_window(settings: Settings, change: Change) -> None:
    overrides = _take_overrides(settings)
    if change.without is Feature.WINDOW:
        overrides = {key: value for key, value in overrides.items() if key not in WINDOW_KEYS}
        _set(settings, "--disable-sliding-window")
    else:
        overrides["sliding_window"] = change.size
    if overrides:
        _set(settings, OVERRIDES, json.dumps(overrides))


def changed(command: ServeCommand, change: Change | None) -> ServeCommand:
    if change is None:
        return command
    settings = settings_of(command)
    if change.without in SIZE_FLAGS:
        _set(settings, SIZE_FLAGS[change.without], change.size)
    if change.without is Feature.CHUNKS:
        settings.pop("--long-prefill-token-threshold", None)
    if change.without is Feature.PADDING:
        settings.pop(PADDING, None)
    if change.without is Feature.PREFIX_CACHING:
        settings.pop("--enable-prefix-caching", None)
        _set(settings, "--no-enable-prefix-caching")
    if change.alters_the_model:
        _change_window(settings, change)
    return with_settings(command, settings)


def with_pool(command: ServeCommand, pool: SmallPool | None) -> ServeCommand:
    if pool is None:
        return command
    settings = settings_of(command)
    _set(settings, "--max-model-len", pool.max_model_tokens)
    _set(settings, "--num-gpu-blocks-override", pool.blocks)
    return with_settings(command, settings)
