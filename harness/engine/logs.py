"""Reads from a server's log why it failed."""

import re
from pathlib import Path

from harness.kv.geometry import REFUSAL_MARK
from harness.util.credentials import blank

VLLM_REFUSALS = (
    "is not valid for this configuration",
    "does not satisfy every supported set",
    "No common block size",
    "cannot be split into",
    "Page padding requires",
    "Padded KV pages do not support",
    "Model Runner V2 does not yet support",
    "Model Runner V1 does not support",
    "async scheduling is only supported",
    "does not support HMA",
    "does not support LoRA yet",
    "Pipeline parallelism is not supported",
    "Decode Context Parallelism (DCP) requires",
    "PD with decode_context_parallel_size",
    # What NixlConnector does not transfer between.
    "NIXL compatibility hash mismatch",
    "is not divisible by remote block size",
    "Heterogeneous TP expects same kv_cache_layout",
    "Heterogeneous TP head-dimension splitting requires",
    "cannot be partitioned into NIXL regions",
    "must equal local",
    "block sizes are not supported",
    "HMA does not support block size post processing",
    "Prefix caching with heterogeneous physical_blocks_per_logical",
)
EXCEPTION = re.compile(r"\b([\w.]*(?:Error|Exception|Unsupported)|vllm(?: serve)?: error): (.+)")
# What fails a start whatever the build is, and so never counts as its crash.
SURROUNDINGS = {
    "Address already in use": "the port was taken",
    "No space left on device": "the disk is full",
    "Disk quota exceeded": "the disk is full",
    "is less than desired": "another process holds the device's memory",
    "No CUDA GPUs are available": "the GPU cannot be reached",
    "NVIDIA driver": "the GPU cannot be reached",
} | dict.fromkeys(
    (
        "huggingface_hub.errors.",
        "Invalid repository ID or local directory",
        "is not a local folder and is not a valid model identifier",
        "couldn't connect to",
        "gated repo",
    ),
    "the model could not be downloaded",
)
# A compiler writes these itself, so they are looked for in the whole log.
BUILD_TOOLS = {
    r"Error: Failed to find C compiler": "Triton finds no C compiler",
    r"fatal error: Python\.h: No such file": "Triton cannot compile without Python.h",
    r"Error: libcuda\.so cannot found": "Triton cannot find the driver's libcuda",
    r"InvalidCxxCompiler: No working|c\+\+: (command )?not found": "there is no C++ compiler",
    r"Error: Could not find nvcc|bin/nvcc: (not found|No such file)": "FlashInfer finds no nvcc",
    r"ld: cannot find -lcuda(rt)?\b": "FlashInfer finds no CUDA libraries beside its nvcc",
    r"FileNotFoundError: .*: 'ninja'": "FlashInfer finds no ninja",
}
# vLLM calls a backend that it cannot import "not valid", although that refused nothing.
NOT_IMPORTED = re.compile(r"Reason: \[(ModuleNotFoundError|ImportError|OSError): ")
LIBRARY_MISSING = re.compile(r"No module named '(?!vllm\.(?!\w*_C'))|cannot open shared object|_C is not available")
WARNING_LINE = re.compile(r"^.*\bWARNING \d\d-\d\d .*$", re.MULTILINE)
FAILED_ASSERTION = re.compile(r"\b(assert .+)\n(?:.*\^+\n)?.*\bAssertionError$", re.MULTILINE)
FAILED_WORKER = re.compile(r"^\((Worker_\w+) pid=\d+\) ERROR .*\bWorkerProc ", re.MULTILINE)
# A server that is told to stop logs errors too, but only after this line.
ORDERLY_STOP = re.compile(r"Shutting down|\[shutdown\]|KeyboardInterrupt")
CONSEQUENCES = (
    "Engine core initialization failed",
    "EngineCore encountered",
    "See stack trace",
    "Connection closed by peer",
)


def read_log(log: Path) -> str:
    """Blanks the secrets in a log file, and returns its text."""
    text = log.read_text(errors="replace") if log.exists() else ""
    blanked = blank(text)
    if blanked != text:
        log.write_text(blanked)
    return blanked


def has_failed(text: str) -> bool:
    return cause(ORDERLY_STOP.split(text)[0]) is not None


def failed_worker(text: str) -> str | None:
    """Names the first of several workers that logged an error, as vLLM does: `Worker_PP1_TP0`."""
    match = FAILED_WORKER.search(text)
    return match[1] if match else None


def _lacks_library(message: str) -> bool:
    return "Selected backend" in message and bool(LIBRARY_MISSING.search(message))


def refusal(text: str) -> str | None:
    """Returns the reason if the plugin, or vLLM itself, refused the configuration by design."""
    for kind, message in EXCEPTION.findall(text) + re.findall(f"()({REFUSAL_MARK}.+)", text):
        if REFUSAL_MARK in message:
            return message.partition(REFUSAL_MARK)[2].split(" [type=")[0].strip()
        if kind.endswith("KVCachedConfigError"):
            return f"kvcached refuses it: {message.strip()}"
        if NOT_IMPORTED.search(message) or _lacks_library(message):
            continue
        if any(phrase in message for phrase in VLLM_REFUSALS):
            return f"vLLM refuses it: {message.strip()}"
    return None


def outside_cause(text: str) -> str | None:
    errors = [f"{kind}: {message}" for kind, message in EXCEPTION.findall(text)]
    errors += re.findall(r"Value error, .+", text)
    if any(map(_lacks_library, errors)):
        return "this machine lacks the backend's library"
    for pattern, why in BUILD_TOOLS.items():
        if re.search(pattern, text):
            return f"{why} (see kvharness doctor)"
    for phrase, why in SURROUNDINGS.items():
        if any(phrase in error for error in errors):
            return why
    return None


def cause(text: str) -> str | None:
    """Returns the exception that is not merely the consequence of another. One that a warning mentions is none."""
    text = FAILED_ASSERTION.sub(r"AssertionError: \1", WARNING_LINE.sub("", text))
    if worker := FAILED_WORKER.search(text):
        # One of several workers goes on after its first error, and its later ones only follow from that.
        exceptions = EXCEPTION.findall(text, worker.start())
    else:
        exceptions = EXCEPTION.findall(text)[::-1]
    for kind, message in exceptions:
        if not any(phrase in message for phrase in CONSEQUENCES):
            return f"{kind}: {message}"[:400]
    return None
