"""The process's one pool of kernel threads, and the kernels that they can run."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable

import jax
from llvmlite import ir

from lamina_ops.native import compiler, dispatcher
from lamina_ops.native.instructions import InstructionSet, host_instruction_sets

FFI_TARGET = "lamina"
STACK_BYTES = 8 << 20

_lock = threading.Lock()


class _Pool:
    def __init__(self) -> None:
        self.libc = ctypes.CDLL(None)
        self.libc.calloc.restype = ctypes.c_void_p
        address = self.libc.calloc(1, ctypes.sizeof(dispatcher.Board))  # not Python's: it outlives shutdown
        self.board = dispatcher.Board.from_address(address)
        self.libc.pthread_mutex_init(ctypes.byref(self.board, dispatcher.Board.mutex.offset), None)
        isa = host_instruction_sets()[-1]
        generate = functools.partial(dispatcher.generate, isa)
        handle, self.work = compiler.load("dispatcher", generate, isa, ["handle", "work"], {"board": address})
        jax.ffi.register_ffi_target(FFI_TARGET, jax.ffi.pycapsule(ctypes.c_void_p(handle)), platform="cpu")
        self.threads = 1  # the caller is the first

    def add_worker(self) -> None:
        attributes, thread = ctypes.create_string_buffer(128), ctypes.c_void_p()
        self.libc.pthread_cond_init(ctypes.byref(self.board.alarms[self.threads]), None)
        self.libc.pthread_attr_init(attributes)
        self.libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(STACK_BYTES))
        # If the system refuses a thread, the others claim its share.
        work, worker = ctypes.c_void_p(self.work), ctypes.c_void_p(self.threads)
        self.libc.pthread_create(ctypes.byref(thread), attributes, work, worker)
        self.libc.pthread_attr_destroy(attributes)
        self.threads += 1


_pool = functools.cache(_Pool)


def start_threads(count: int) -> None:
    with _lock:
        while (pool := _pool()).threads < count:
            pool.add_worker()


def register(name: str, generate: Callable[[], ir.Module], isa: InstructionSet) -> int:
    """Make a kernel known to the pool. Returns its key, which is the same in every process."""
    key = int.from_bytes(hashlib.sha256(f"{name} {isa}".encode()).digest()[:7]) + 1
    with _lock:
        board, slot = _pool().board, key % dispatcher.MAX_KERNELS
        while board.keys[slot] not in (0, key):
            slot = (slot + 1) % dispatcher.MAX_KERNELS
        if not board.keys[slot]:
            (board.kernels[slot],) = compiler.load(name, generate, isa, ["kernel"])
            board.keys[slot] = key
    return key
