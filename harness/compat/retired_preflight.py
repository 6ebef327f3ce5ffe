"""Released names of the preflight, whose work harness.plugin.libraries does."""

from typing import Any

NEED_KERNELS = {
    "vllm.v1.attention.backends.fa_utils": ("get_flash_attn_version", "is_fa_version_supported"),
    "vllm.utils.flashinfer": ("supports_trtllm_attention",),
}


class Kernels:
    consulted = False

    @classmethod
    def absent(cls, *_: Any, **__: Any) -> None:
        cls.consulted = True
