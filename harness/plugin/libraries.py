"""Watches the compiled libraries that vLLM's backends consult when they are asked what they support.

Without its library a backend answers "no" to what it could do. So it is asked again, as if that were there.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from typing import Any

FLASH_ATTENTION = "FlashAttention"
FLASH_MLA = "FlashMLA"
# A library is there if one of these can be imported.
EXTENSIONS = {
    FLASH_ATTENTION: ("vllm.vllm_flash_attn._vllm_fa2_C", "vllm.vllm_flash_attn._vllm_fa3_C"),
    FLASH_MLA: ("vllm._flashmla_C",),
}
FA_UTILS = "vllm.v1.attention.backends.fa_utils"
FLASH_ATTN_BACKEND = "vllm.v1.attention.backends.flash_attn"


def _flash_attention_version() -> int:
    from vllm.platforms import current_platform

    return {9: 3, 10: 4}.get(current_platform.get_device_capability().major, 2)


# The functions that look for a library, and what each says when it is there.
QUESTIONS: list[tuple[str, str, str, Callable[[], object]]] = [
    (FLASH_ATTENTION, FA_UTILS, "get_flash_attn_version", _flash_attention_version),
    (FLASH_ATTENTION, FA_UTILS, "is_fa_version_supported", lambda: True),
    (FLASH_ATTENTION, FA_UTILS, "is_flash_attn_varlen_func_available", lambda: True),
    (FLASH_ATTENTION, FA_UTILS, "flash_attn_supports_mla", lambda: True),
    (FLASH_MLA, "vllm.v1.attention.ops.flashmla", "_is_flashmla_available", lambda: (True, None)),
]


@cache
def loads(library: str) -> bool:
    from vllm.platforms import current_platform

    for extension in EXTENSIONS[library] if current_platform.is_cuda() else ():
        with suppress(ImportError, OSError):
            import_module(extension)
            return True
    return False


class Libraries:
    """Collects in `missed` the libraries that were looked for and do not load."""

    def __init__(self) -> None:
        self.missed: set[str] = set()
        self.pretending = False

    def watch(self) -> None:
        """Wraps vLLM's look-ups. It has to run before any backend is imported and binds them to its own names."""
        for library, module_name, name, if_present in QUESTIONS:
            with suppress(ImportError, AttributeError):  # Another version has it elsewhere.
                module = import_module(module_name)
                setattr(module, name, self._watched(library, getattr(module, name), if_present))
        # FLASH_ATTN imports this one only with its library, and calls it in any case.
        with suppress(ImportError, AttributeError):
            supports_sinks = import_module(FA_UTILS).flash_attn_supports_sinks
            vars(import_module(FLASH_ATTN_BACKEND)).setdefault(supports_sinks.__name__, supports_sinks)

    def _watched(self, library: str, look: Callable[..., object], if_present: Callable[[], object]) -> Any:
        def watched(*args: Any, **kwargs: Any) -> object:
            if not loads(library):
                self.missed.add(library)
                if self.pretending:
                    return if_present()
            return look(*args, **kwargs)

        return watched

    @contextmanager
    def as_if_present(self) -> Iterator[None]:
        self.pretending = True
        try:
            yield
        finally:
            self.pretending = False
