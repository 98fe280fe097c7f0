"""The native side of a call: XLA's one entry point into Lamina, and the threads that share its tasks.

A call carries a plan, an array of int64 that holds no address and so can be cached with the program:

    plan  = threads, length, stage...
    stage = length, tasks, job...          its tasks run in any order, after those of the stage before
    job   = length, tasks, kernel's key, argument...

Workers spin for about a millisecond after a task, as waking a thread costs more than most tasks do.
"""

from collections.abc import Iterator
from ctypes import c_char, c_int64

from llvmlite import ir

from lamina_ops.native import ffi
from lamina_ops.native.code import ADDRESS, I8, I32, I64, VOID, Code, Pointer, Value
from lamina_ops.native.ffi import field
from lamina_ops.native.instructions import InstructionSet

MAX_THREADS, MAX_KERNELS, MAX_BUFFERS = 512, 1 << 16, 64
PAUSES_PER_YIELD, YIELDS_BEFORE_SLEEP = 128, 400
KERNEL_SIGNATURE = (VOID, I64, ADDRESS, ADDRESS)  # task, arguments, buffers

_Line = c_int64 * 16  # counters that threads fight over get cache lines of their own
_Opaque = c_char * 128  # room for any system's pthread_mutex_t or pthread_cond_t
Board = ffi.struct(
    offer=_Line,  # the threads that may help << 32 | the tasks not yet claimed
    finished=_Line,
    taken=_Line,  # by the caller whose stage is on the board
    stage=c_int64,
    buffers=_Line,
    asleep=c_int64 * MAX_THREADS,
    mutex=_Opaque,
    alarms=_Opaque * MAX_THREADS,
    keys=c_int64 * MAX_KERNELS,  # an open-addressed table of kernels
    kernels=c_int64 * MAX_KERNELS,
)
UNCLAIMED = 2**32 - 1


class _Thread(Code):
    """A function that takes part in the pool."""

    def __init__(self, module: ir.Module, name: str, isa: InstructionSet) -> None:
        super().__init__(module, name, ADDRESS, ADDRESS)
        self.isa, self.board = isa, Pointer(self, module.get_global("board"), I8)
        self.offer, self.finished = field(self.board, Board.offer), field(self.board, Board.finished)
        self.mutex = field(self.board, Board.mutex)

    def read(self, shared: Pointer) -> Value:
        return Value(self, self.builder.load_atomic(shared.ir, "seq_cst", 8, typ=I64))

    def update(self, operation: str, shared: Pointer, operand: Value | int) -> Value:
        return Value(self, self.builder.atomic_rmw(operation, shared.ir, self.value(operand).ir, "seq_cst"))

    def alarm(self, worker: Value) -> Pointer:
        return field(self.board, Board.alarms, I8) + worker * len(_Opaque())

    def is_open(self, offer: Value, worker: Value | int) -> Value:
        return (offer & UNCLAIMED).differs(0) & (offer >> 32 > worker)

    def idle(self, spins: Value) -> None:
        self.isa.pause(self)
        with self.when((spins % PAUSES_PER_YIELD).equals(PAUSES_PER_YIELD - 1)):
            self.call("sched_yield", I32)

    def locked(self) -> Iterator[None]:
        self.call("pthread_mutex_lock", I32, self.mutex)
        yield
        self.call("pthread_mutex_unlock", I32, self.mutex)

    def run_task(self, stage: Pointer, index: Value, buffers: Pointer) -> None:
        start, task = self.variable(2), self.variable(index)
        for _ in self.repeat_while(lambda: task.value >= stage[start.value + 1]):
            task.value -= stage[start.value + 1]
            start.value += stage[start.value]
        job = stage + start.value
        slot = self.variable(job[2] % MAX_KERNELS)
        for _ in self.repeat_while(lambda: field(self.board, Board.keys)[slot.value].differs(job[2])):
            slot.value = (slot.value + 1) % MAX_KERNELS
        signature = ir.FunctionType(KERNEL_SIGNATURE[0], KERNEL_SIGNATURE[1:]).as_pointer()
        kernel = field(self.board, Board.kernels, signature)[slot.value]
        self.builder.call(kernel.ir, [task.value.ir, (job + 3).ir, buffers.ir])

    def try_to_claim(self, offer: Value) -> None:
        swap = self.builder.cmpxchg(self.offer.ir, offer.ir, (offer - 1).ir, "seq_cst")
        with self.when(Value(self, self.builder.extract_value(swap, 1))):
            # Read only now: a claimed task keeps its stage on the board.
            stage = field(self.board, Board.stage).follow(I64)
            buffers = field(self.board, Board.buffers).follow(ADDRESS)
            self.run_task(stage, stage[1] - (offer & UNCLAIMED), buffers)
            self.update("add", self.finished, 1)

    def share(self, stage: Pointer, buffers: Pointer, threads: Value) -> None:
        """Put a stage on the board, and work on it until all its tasks have finished."""
        field(self.board, Board.stage, ADDRESS)[0] = stage.address()
        field(self.board, Board.buffers, ADDRESS)[0] = buffers.address()
        self.finished[0] = 0
        self.update("xchg", self.offer, threads << 32 | stage[1])
        for worker in self.range(1, threads):
            with self.when(self.read(field(self.board, Board.asleep) + worker).differs(0)):
                for _ in self.locked():
                    field(self.board, Board.asleep)[worker] = 0
                    self.call("pthread_cond_signal", I32, self.alarm(worker))
        for _ in self.repeat_while(lambda: self.is_open(self.read(self.offer), 0)):
            offer = self.read(self.offer)
            with self.when(self.is_open(offer, 0)):
                self.try_to_claim(offer)
        spins = self.variable(0)
        for _ in self.repeat_while(lambda: self.read(self.finished) < stage[1]):
            spins.value += 1
            self.idle(spins.value)


def _work(code: _Thread) -> None:
    worker = Value(code, code.builder.ptrtoint(code.arguments[0].ir, I64))
    asleep, spins = field(code.board, Board.asleep) + worker, code.variable(0)
    code.isa.flush_denormals(code)
    for _ in code.repeat_while(lambda: worker > 0):
        offer = code.read(code.offer)
        with code.when(code.is_open(offer, worker)):
            code.try_to_claim(offer)
            spins.value = code.value(0)
        spins.value += 1
        code.idle(spins.value)
        with code.when(spins.value > PAUSES_PER_YIELD * YIELDS_BEFORE_SLEEP):
            for _ in code.locked():
                code.update("xchg", asleep, 1)
                with code.when(code.is_open(code.read(code.offer), worker).equals(0)):
                    code.call("pthread_cond_wait", I32, code.alarm(worker), code.mutex)
                asleep[0] = 0
            spins.value = code.value(0)
    code.builder.ret(ADDRESS(None))


def _answer_handshake(code: Code, frame: Pointer) -> None:
    """XLA first calls a handler with an extension, to ask which version of the interface it speaks."""
    with code.when(field(frame, ffi.CallFrame.extension_start)[0].differs(0)):
        extension = field(frame, ffi.CallFrame.extension_start).follow(I8)
        metadata = field(extension, ffi.MetadataExtension.metadata).follow(I8)
        theirs = field(field(frame, ffi.CallFrame.api).follow(I8), ffi.Api.version)
        for part in (ffi.Version.major, ffi.Version.minor):
            field(field(metadata, ffi.Metadata.version), part, I32)[0] = field(theirs, part, I32)[0]
        field(metadata, ffi.Metadata.traits, I32)[0] = 0
        code.builder.ret(ADDRESS(None))


def _gather_buffers(code: Code, frame: Pointer) -> Pointer:
    """The addresses of the call's inputs, then of its outputs."""
    buffers, count = code.stack(ADDRESS, MAX_BUFFERS), code.variable(0)
    for side in (field(frame, ffi.CallFrame.args), field(frame, ffi.CallFrame.rets)):
        for index in code.range(0, field(side, ffi.Buffers.size)[0]):
            buffer = (field(side, ffi.Buffers.buffers).follow(ADDRESS) + index).follow(I8)
            buffers[count.value] = field(buffer, ffi.Buffer.data, ADDRESS)[0]
            count.value += 1
    return buffers


def _handle(code: _Thread) -> None:
    frame = Pointer(code, code.arguments[0].ir, I8)
    _answer_handshake(code, frame)
    buffers = _gather_buffers(code, frame)
    attribute = field(field(frame, ffi.CallFrame.attrs), ffi.Attributes.values).follow(ADDRESS).follow(I8)
    plan = field(attribute, ffi.Array.data).follow(I64)
    restore_float_mode = code.isa.flush_denormals(code)
    taken, start = field(code.board, Board.taken), code.variable(2)
    for _ in code.repeat_while(lambda: start.value < plan[1]):
        stage, alone = plan + start.value, code.variable(1)
        # While another call holds the board, this one works alone. The result is the same.
        with code.when((plan[0] > 1) & (stage[1] > 1)), code.when(code.update("xchg", taken, 1).equals(0)):
            code.share(stage, buffers, plan[0])
            code.update("xchg", taken, 0)
            alone.value = code.value(0)
        for task in code.range(0, stage[1] * alone.value):
            code.run_task(stage, task, buffers)
        start.value += stage[0]
    restore_float_mode()
    code.builder.ret(ADDRESS(None))


def generate(isa: InstructionSet) -> ir.Module:
    """A module that exports `handle` and `work`, and imports `board`."""
    module = ir.Module()
    ir.GlobalVariable(module, I8, "board").type = ADDRESS
    _handle(_Thread(module, "handle", isa))
    _work(_Thread(module, "work", isa))
    return module
