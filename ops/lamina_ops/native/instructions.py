"""What differs between instruction sets: byte dot products, table lookups and the size of the registers."""

import abc
import contextlib
import ctypes
import dataclasses
import functools
import platform
import sys
from collections.abc import Callable, Sequence
from typing import ClassVar

import llvmlite.binding as llvm

from lamina_ops.native.code import I8, I16, I32, I64, LANES, VOID, Code, Pointer, Value, vector

ACTIVATION_PEAK = 127
AT_HWCAP, HWCAP_ASIMDDP = 16, 1 << 20


@dataclasses.dataclass(frozen=True)
class InstructionSet(abc.ABC):
    name: str
    features: tuple[str, ...] = dataclasses.field(repr=False)
    register_bytes: int = dataclasses.field(repr=False)
    # How many vectors of LANES floats a kernel should work on side by side, with 4 to 6 sums for each.
    vectors: int = dataclasses.field(repr=False)

    architecture: ClassVar[str]
    cpu: ClassVar[str]
    # Whether `dot_step` takes weights above 127 as they are. If not, they must be centred on zero.
    takes_unsigned_bytes: ClassVar[bool] = False
    # Whether partial sums are pairs of int16, which `add_pairs` can scale for nothing as it widens them.
    sums_in_pairs: ClassVar[bool] = False

    @abc.abstractmethod
    def dot_step(self, partial: Value | None, weights: Value, four: Value, signed: bool) -> Value:
        """Add, in each lane, the lane's 4 weight bytes times the 4 activation bytes of `four`."""

    def steps_before_overflow(self, peak: int) -> int:
        """How many steps a partial sum holds, for weights no larger than `peak`."""
        return sys.maxsize

    def widen(self, partial: Value) -> Value:
        """A partial sum as one int32 in each lane."""
        return partial

    def add_pairs(self, shorts: Value, factors: Value) -> Value:
        """In each lane, the sum of its two int16, each times its factor."""
        raise NotImplementedError

    def start(self, total: Value) -> Value | None:
        """`total` as a partial sum to go on from, if partial sums can hold it."""
        return total

    def in_order(self, sums: Value) -> Value:
        """The same sums, which the compiler may not put off until after later ones."""
        return sums

    def spread_four(self, activations: Pointer, index: int) -> Value:
        """The 4 bytes at `4 * index`, in every lane."""
        return activations.view(I32)[index].splat()

    @abc.abstractmethod
    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        """Replace each byte, from 0 to 15, with its entry in the table."""

    @abc.abstractmethod
    def pause(self, code: Code) -> None:
        """Tell the core that this is a spin loop."""

    @abc.abstractmethod
    def flush_denormals(self, code: Code) -> Callable[[], object]:
        """Treat denormal floats as zero on this thread, as XLA does. Returns what undoes it."""

    def _each_register(self, name: str, result: Value, *operands: Value) -> Value:
        """An intrinsic over vectors wider than a register. The result has the type of `result`."""
        count = 4 * LANES // self.register_bytes
        kind = vector(result.element, result.ir.type.count // count)
        pieces = zip(*(operand.split(count) for operand in operands), strict=True)
        return result.code.concatenate([result.code.call(name, kind, *piece) for piece in pieces])


class X86(InstructionSet):
    architecture, cpu = "x86_64", "x86-64-v3"

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        name = "llvm.x86.avx512.pshuf.b.512" if self.register_bytes == 64 else "llvm.x86.avx2.pshuf.b"
        entries = indices.code.constant([*table] * 4, I8)
        return self._each_register(name, entries, entries, indices.view(I8)).view(I32)

    def pause(self, code: Code) -> None:
        code.call("llvm.x86.sse2.pause", VOID)

    def flush_denormals(self, code: Code) -> Callable[[], object]:
        before, after = code.stack(I32, 1), code.stack(I32, 1)
        code.call("llvm.x86.sse.stmxcsr", VOID, before)
        after[0] = before[0] | 0x8040
        code.call("llvm.x86.sse.ldmxcsr", VOID, after)
        return lambda: code.call("llvm.x86.sse.ldmxcsr", VOID, before)


class Vnni(X86):
    takes_unsigned_bytes = True

    def dot_step(self, partial: Value | None, weights: Value, four: Value, signed: bool) -> Value:
        assert partial is not None
        name = f"llvm.x86.avx512.vpdpbusd.{8 * self.register_bytes}"
        return self._each_register(name, partial, partial, weights.view(I8), four.view(I8))


class Avx2(X86):
    """Multiplies unsigned by signed bytes into saturating int16, so partial sums are short."""

    sums_in_pairs = True

    def dot_step(self, partial: Value | None, weights: Value, four: Value, signed: bool) -> Value:
        left, right = weights.view(I8), four.view(I8)
        if signed:  # move the weights' signs over to the activations
            left, right = (self._each_register("llvm.x86.avx2.psign.b", x, x, left) for x in (left, right))
        pairs = self._each_register("llvm.x86.avx2.pmadd.ub.sw", weights.view(I16), left, right)
        return pairs if partial is None else partial + pairs

    def steps_before_overflow(self, peak: int) -> int:
        return (2**15 - 1) // (2 * peak * ACTIVATION_PEAK)

    def widen(self, partial: Value) -> Value:
        return self.add_pairs(partial, partial.code.full(1, I16, 2 * LANES))

    def add_pairs(self, shorts: Value, factors: Value) -> Value:
        return self._each_register("llvm.x86.avx2.pmadd.wd", shorts.view(I32), shorts, factors)

    def start(self, total: Value) -> Value | None:
        return None

    def in_order(self, sums: Value) -> Value:
        # LLVM would finish one token's sums before it begins the next's, and spill every weight to do so.
        return sums.code.concatenate([sums.code.pin(register) for register in sums.split(2)])


class ArmDot(InstructionSet):
    architecture, cpu = "aarch64", "generic"

    def dot_step(self, partial: Value | None, weights: Value, four: Value, signed: bool) -> Value:
        assert partial is not None
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return self._each_register(name, partial, partial, weights.view(I8), four.view(I8))

    def spread_four(self, activations: Pointer, index: int) -> Value:
        # sdot takes a lane of a register as its operand, so one load serves four steps.
        return activations.view(I32).load(index - index % 4, lanes=4).shuffle([index % 4] * LANES)

    def look_up(self, table: Sequence[int], indices: Value) -> Value:
        entries = indices.code.constant([*table] * 4, I8)
        name = "llvm.aarch64.neon.tbl1.v16i8"
        return self._each_register(name, entries, entries, indices.view(I8)).view(I32)

    def pause(self, code: Code) -> None:
        code.call("llvm.aarch64.hint", VOID, code.value(1, I32))

    def flush_denormals(self, code: Code) -> Callable[[], object]:
        before = code.call("llvm.aarch64.get.fpcr", I64)
        code.call("llvm.aarch64.set.fpcr", VOID, before | 1 << 24)
        return lambda: code.call("llvm.aarch64.set.fpcr", VOID, before)


class ByteDot:
    """An exact sum of byte products in each lane, widened as often as the instruction set needs."""

    def __init__(self, isa: InstructionSet, start: Value, peak: int, signed: bool, in_order: bool) -> None:
        self._settle = isa.in_order if in_order else lambda sums: sums
        self._isa, self._signed, self._room = isa, signed, isa.steps_before_overflow(peak)
        self._partial, self._steps = isa.start(start), 0
        self._widened = [start] if self._partial is None else []

    def add(self, weights: Value, four: Value) -> None:
        self._partial = self._settle(self._isa.dot_step(self._partial, weights, four, self._signed))
        self._steps += 1
        if self._steps % self._room == 0:
            self._widened, self._partial = [self._settle(self.total())], None

    def total(self) -> Value:
        terms = self._widened + ([] if self._partial is None else [self._isa.widen(self._partial)])
        return functools.reduce(lambda left, right: left + right, terms)


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
INSTRUCTION_SETS = {  # the fastest first
    isa.name: isa
    for isa in (
        Vnni("avx512-vnni", _AVX512, register_bytes=64, vectors=4),
        Vnni("avx-vnni", (*_AVX2, "avxvnni"), register_bytes=32, vectors=1),
        Avx2("avx2", _AVX2, register_bytes=32, vectors=1),
        ArmDot("arm-dotprod", ("neon", "dotprod"), register_bytes=16, vectors=1),
    )
}


@functools.cache
def host_features() -> set[str]:
    features: set[str] = set()
    with contextlib.suppress(RuntimeError):  # where LLVM cannot tell
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    # LLVM does not report Arm's dot product. Every Apple core has it, and Linux has a flag for it.
    machine = sys.platform, platform.machine()
    if machine == ("darwin", "arm64") or (
        machine == ("linux", "aarch64") and ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP
    ):
        features |= {"neon", "dotprod"}
    return features


def host_instruction_sets() -> list[InstructionSet]:
    return [isa for isa in INSTRUCTION_SETS.values() if set(isa.features).issubset(host_features())]
