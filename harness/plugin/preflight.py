"""Asks the engine's own backend classes about configurations, from a model's config.json and without its weights.

Standard input holds the questions as JSON, and the only argument, if any, the compute capability of a GPU that need
not be there. Standard output gets one answer a line.
"""

import json
import os
import re
import sys
from collections.abc import Callable
from copy import copy
from functools import cache
from typing import Any

from harness.kv.geometry import REFUSAL_MARK, Page, Unsupported, padded_bytes
from harness.plugin import settings
from harness.plugin.libraries import FLASH_ATTENTION, Libraries, loads

LIBRARIES = Libraries()
# How an import, or a backend that looks for its library itself, says that it is not there.
LACKS_LIBRARY = re.compile(
    r"No module named|cannot open shared object|not installed|is not available|requires the CUDA"
)
SPARSE_IS_UNKNOWN = "only the model's code knows whether its attention is sparse"
XQA_CAPABILITIES = (9, 12)
XQA_LARGEST_HEAD = 256


class Undetermined(Exception):
    pass


class MissingLibrary(Undetermined):
    def __init__(self, what: str) -> None:
        super().__init__(f"this machine lacks the library: {what}")


def assume_gpu(capability: str) -> None:
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    class AssumedGpu(Platform):
        _enum = PlatformEnum.OOT
        device_name = device_type = "cpu"

        @classmethod
        def import_kernels(cls) -> None:
            pass

        @classmethod
        def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
            return DeviceCapability(*map(int, capability.split(".")))

    vars(vllm.platforms)["_current_platform"] = AssumedGpu()


@cache
def _parser() -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.model_executor.models import registry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def here(inspect: Callable[[], Any]) -> Any:
        return inspect()

    registry._run_in_subprocess = here  # Another interpreter would import vLLM again, for each architecture.
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    # Only `parse_args` reads `--flag.key=value`, and it has to let the API server's own flags pass.
    parse_known = parser.parse_known_args
    parser.parse_known_args = lambda *args, **kwargs: (parse_known(*args, **kwargs)[0], [])
    return parser


@cache
def _unreachable(model: str) -> str | None:
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    try:
        return None if get_hf_file_to_dict("config.json", model) else "it has no config.json"
    except Exception as error:  # The hub's client raises its own errors and those of its HTTP library.
        return type(error).__name__


@cache
def _engine_config(model: str, args: tuple[str, ...]) -> Any:
    from vllm.engine.arg_utils import AsyncEngineArgs

    if why := _unreachable(model):
        raise Undetermined(f"the configuration of {model} could not be read: {why}")
    parsed = _parser().parse_args([*args, "--model", model])
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config()


def _backend(config: Any, name: str | None, sinks: bool) -> Any:
    """Returns the backend's class. What only a model's code knows, such as sparse attention, is left to the launch."""
    from vllm.platforms import current_platform
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.selector import AttentionSelectorConfig

    model, cache, selected = config.model_config, config.cache_config, config.attention_config.backend
    wanted = AttentionSelectorConfig(
        head_size=model.get_head_size(),
        dtype=model.dtype,
        kv_cache_dtype=cache.cache_dtype,
        block_size=cache.block_size if cache.user_specified_block_size else None,
        use_mla=model.use_mla,
        has_sink=sinks,
        has_sliding_window=bool(model.get_sliding_window()),
    )
    if os.getenv(settings.PLATFORM) == "cpu":
        if "SPARSE" in (name or getattr(selected, "name", "")):
            raise Undetermined(SPARSE_IS_UNKNOWN)
        os.environ[settings.BACKEND] = name or "sdpa"
        return resolve_obj_by_qualname(current_platform.get_attn_backend_cls(selected, wanted))
    capability = current_platform.get_device_capability()
    if capability is None or selected is None or config.attention_config.backend_per_kind:
        raise Undetermined("vLLM chooses the backend" if capability else "there is no GPU to ask")
    backend = resolve_obj_by_qualname(name) if name else selected.get_class()
    if backend.is_sparse():
        raise Undetermined(SPARSE_IS_UNKNOWN)
    LIBRARIES.missed.clear()  # Importing a backend looks for them too.
    reasons = backend.validate_configuration(device_capability=capability, **wanted._asdict())
    if refusals := [reason for reason in reasons if LIBRARIES.missed or not LACKS_LIBRARY.search(reason)]:
        raise Unsupported(f"{name or selected.name} declares: {'; '.join(refusals)}")
    if reasons:
        raise MissingLibrary("; ".join(reasons))
    return backend


def _require_flash_attention(backend: Any) -> None:
    """Looks for the library, which its backends do not. MLA needs it for prefill, whichever backend decodes."""
    from vllm.platforms import current_platform

    needs_it = backend.get_name().startswith("FLASH_ATTN") or backend.is_mla()
    if needs_it and current_platform.is_cuda() and not loads(FLASH_ATTENTION):
        raise MissingLibrary(FLASH_ATTENTION)


def _check_layout(backend: Any, layout: str | None) -> None:
    declared = [known.name for known in backend.supported_kv_cache_layouts() or ()]
    if layout and declared and layout not in declared:
        raise Unsupported(f"the backend declares the layouts {', '.join(declared)}, and not {layout}")


def _block_tokens(config: Any, backend: Any) -> int:
    """Returns the block of the layers without a window, once vLLM has raised it for a hybrid model."""
    from vllm.platforms import current_platform

    config = copy(config)
    cache = config.cache_config = copy(config.cache_config)
    if not cache.user_specified_block_size:
        cache.block_size = backend.get_preferred_block_size(cache.DEFAULT_BLOCK_SIZE)
    if config.model_config.is_hybrid:
        current_platform._align_hybrid_block_size(config, backend)
    return cache.block_size


def _decodes_with_xqa(config: Any, backend: Any) -> bool:
    from vllm.platforms import current_platform

    if backend.get_name() != "FLASHINFER" or config.attention_config.use_trtllm_attention is False:
        return False
    return current_platform.get_device_capability().major in XQA_CAPABILITIES


def _check_xqa_stride(config: Any, block_tokens: int, kernel_tokens: int, padding: str) -> None:
    """Refuses a stride of which XQA would silently drop the remainder, as it divides by the size of a head."""
    model = config.model_config
    if model.get_head_size() > XQA_LARGEST_HEAD:
        return
    element_bytes = 1 if config.cache_config.cache_dtype.startswith("fp8") else model.dtype.itemsize
    head_bytes = model.get_head_size() * element_bytes
    page_bytes = block_tokens * model.get_num_kv_heads(config.parallel_config) * 2 * head_bytes
    stride_bytes = padded_bytes(page_bytes, padding) // (block_tokens // kernel_tokens)
    if stride_bytes % head_bytes:
        raise Unsupported(
            f"FlashInfer's XQA kernel needs a block stride in whole heads of {head_bytes} bytes, and "
            f"padding={padding} makes it {stride_bytes}. Use padding=double, or "
            "--attention-config.use_trtllm_attention=false"
        )


def _check_pages(config: Any, backend: Any, padding: str) -> None:
    from vllm.v1.worker.utils import select_common_block_size

    from harness.plugin.versions import adapter

    model = config.model_config
    kinds = getattr(model.hf_text_config, "layer_types", None) or ()
    if model.get_sliding_window() and "full_attention" not in kinds:
        return  # A windowed layer chooses a block that its kernel takes whole.
    block_tokens = _block_tokens(config, backend)
    try:
        kernel_tokens = select_common_block_size(block_tokens, [backend])
    except ValueError as error:
        raise Unsupported(f"no kernel block of the backend divides a block of {block_tokens} tokens") from error
    if padding != "none" and kernel_tokens < block_tokens and not adapter().SPREADS_PADDING:
        # The page gives the reason. It does not depend on a token's size.
        Page(1, block_tokens, 1, padded_bytes(block_tokens, padding), kernel_blocks=block_tokens // kernel_tokens)
    if _decodes_with_xqa(config, backend):
        _check_xqa_stride(config, block_tokens, kernel_tokens, padding)


def check(model: str, args: list[str], env: dict[str, str], sinks: bool = False) -> None:
    from vllm.config import set_current_vllm_config

    config = _engine_config(model, tuple(args))
    with set_current_vllm_config(config):
        backend = _backend(config, env.get(settings.BACKEND), sinks)
        if settings.FAULT not in env:  # A fault may be that the declaration is lost.
            _check_layout(backend, env.get("VLLM_KV_CACHE_LAYOUT"))
        if settings.BLOCK_POLICY in env and config.model_config.is_hybrid:
            raise Undetermined("the block policy chooses the block once the model is loaded")
        _check_pages(config, backend, env.get(settings.PADDING, "none"))
        _require_flash_attention(backend)


def _check_apart_from_libraries(question: dict[str, Any]) -> None:
    """Lets a refusal stand only if it would with the missing libraries too."""
    LIBRARIES.missed.clear()
    try:
        check(**question)
    except Unsupported:
        missed = sorted(LIBRARIES.missed)
        if not missed:
            raise
        with LIBRARIES.as_if_present():
            check(**question)
        raise MissingLibrary(" and ".join(missed)) from None


def answer(question: dict[str, Any]) -> dict[str, Any]:
    try:
        _check_apart_from_libraries(question)
    except Unsupported as refusal:
        return {"refusal": str(refusal).removeprefix(REFUSAL_MARK)}
    except Undetermined as why:
        return {"unknown": str(why), "lacks_library": isinstance(why, MissingLibrary)}
    except (Exception, SystemExit) as error:  # Another version of vLLM may fail in any way.
        if isinstance(error, ImportError | OSError) and LACKS_LIBRARY.search(str(error)):
            return {"unknown": str(MissingLibrary(str(error))), "lacks_library": True}
        return {"unknown": f"{type(error).__name__}: {error}"}
    return {}


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    questions = json.load(sys.stdin)
    if sys.argv[1:]:
        assume_gpu(sys.argv[1])
    if os.getenv(settings.PLATFORM) != "cpu":
        os.environ.setdefault("VLLM_HAS_FLASHINFER_CUBIN", "1")  # Or FlashInfer's answers depend on a web request.
        LIBRARIES.watch()
    for question in questions:
        print(json.dumps(answer(question)), file=replies)


if __name__ == "__main__":
    main()
