"""Switches mutants on inside an engine. vLLM loads this file as a plugin.

On request the engine core forks. The parent keeps the sockets and never steps again. The child swaps in the mutants'
code objects and serves. So each trial gets the state of a server that has just started, whatever the last one did.
"""

import gc
import json
import linecache
import os
import pickle
import queue
import resource
import signal
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing import Pipe
from pathlib import Path
from threading import Lock, Thread
from types import CodeType, FunctionType
from typing import Any

import psutil

SOURCES = "MUTATED_SOURCES"  # Names a JSON file that maps modules to their mutated source.
FORK = "mutation_fork"
EXTRA_BYTES = 4 * 2**30  # A mutant that allocates without end crashes past this.


@cache
def _functions() -> dict[str, list[FunctionType]]:
    """Finds every function by its file, since decorators and patches hide some from their modules."""
    by_file = defaultdict(list)
    gc.unfreeze()
    for each in gc.get_objects():
        if type(each) is FunctionType:
            by_file[each.__code__.co_filename].append(each)
    gc.freeze()
    return by_file


def _codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes(constant)


def _compiled(source: str, file: str) -> dict[tuple[str, int], CodeType]:
    module = compile(source, file, "exec", dont_inherit=True)
    return {(code.co_qualname, code.co_firstlineno): code for code in _codes(module)}


def swap(module: str, source: str) -> None:
    """Gives the module's living functions, and its interpreted kernels, the code of `source`."""
    if module not in sys.modules:
        _functions.cache_clear()
    file = str(import_module(module).__file__)
    healthy = _compiled(Path(file).read_text(), file)
    mutated = _compiled(source, file)
    for function in _functions()[file]:
        key = (function.__code__.co_qualname, function.__code__.co_firstlineno)
        if key in mutated and mutated[key] != healthy.get(key):
            function.__code__ = mutated[key]

    # Triton's interpreter compiles each kernel anew from its source. A graph holds on to the result.
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        for kernel, rewritten in interpreter.InterpretedFunction.rewritten_fn.items():
            if kernel.__code__.co_filename == file:
                rewritten.__code__ = interpreter.FunctionRewriter(kernel).rewrite_ast().__code__


def _switch_on(_: object = None) -> int:
    for module, source in json.loads(Path(os.environ[SOURCES]).read_text()).items():
        swap(module, source)
    return os.getpid()


class _Outputs:
    """Takes the place of a child's output queue. A child that dies leaves the API server alive."""

    def __init__(self, parent: Any) -> None:
        self.parent = parent
        self.lock = Lock()

    def put_nowait(self, output: Any) -> None:
        if isinstance(output, bytes):  # The engine says that it is dead, and has logged why.
            os._exit(1)
        with self.lock:
            self.parent.send_bytes(pickle.dumps(output))


def _read_requests(core: Any, parent: Any) -> None:
    """Does for a child what is left of the work of the core's input thread."""
    while True:
        kind, request = pickle.loads(parent.recv_bytes())
        if kind.name == "ABORT":
            core.aborts_queue.put_nowait(request)
        if kind.name == "ADD":
            try:
                request = core.preprocess_add_request(request)
            except Exception:
                core._handle_request_preproc_error(request)
                continue
        core.input_queue.put_nowait((kind, request))


def _become_child(core: Any, parent: Any) -> None:
    most_bytes = psutil.Process().memory_info().vms + EXTRA_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    del core.preprocess_add_request
    core.input_queue = queue.Queue()
    core.aborts_queue = queue.Queue()
    core.output_queue = _Outputs(parent)
    Thread(target=_read_requests, args=(core, parent), daemon=True).start()


def _forward_outputs(core: Any, child: Any) -> None:
    with suppress(EOFError, OSError):
        while True:
            core.output_queue.put_nowait(pickle.loads(child.recv_bytes()))


def _asks_for_fork(kind: Any, request: Any) -> bool:
    return kind.name == "UTILITY" and request[2] == "collective_rpc" and request[3][0] == FORK


def _serve_through_children(core: Any, request: Any) -> Any:
    """Relays between the API server and one child at a time. It returns only in a child, with the call to answer."""
    _functions()
    core.preprocess_add_request = lambda added: added  # It hashes blocks, so it is the child's work.
    while core.is_running():
        child, parent = Pipe()
        pid = os.fork()
        if not pid:
            _become_child(core, parent)
            return request
        parent.close()
        forwarding = Thread(target=_forward_outputs, args=(core, child))
        forwarding.start()
        while core.is_running():
            kind, request = core.input_queue.get()
            if _asks_for_fork(kind, request):
                break
            with suppress(OSError):  # The child has died.
                child.send_bytes(pickle.dumps((kind, request)))
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        forwarding.join()
    raise SystemExit


def install() -> None:
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.worker.worker_base import WorkerBase

    start = EngineCoreProc.__init__
    handle = EngineCoreProc._handle_client_request

    def start_with_mutants(core: Any, *args: Any, **kwargs: Any) -> None:
        _switch_on()
        start(core, *args, **kwargs)

    def handle_or_fork(core: Any, kind: Any, request: Any) -> None:
        if _asks_for_fork(kind, request):
            request = _serve_through_children(core, request)
        handle(core, kind, request)

    EngineCoreProc.__init__ = start_with_mutants
    EngineCoreProc._handle_client_request = handle_or_fork
    setattr(WorkerBase, FORK, _switch_on)
