"""Elementary functions on vectors, with the same bits on every instruction set."""

import math

from lamina_ops.native.code import F32, I32, Value

LOG2_E = math.log2(math.e)
ROUNDER = 1.5 * 2**23  # adding this rounds a float to an integer, which its low bits then hold
ROUNDER_BITS = 0x4B400000


def round_to_integer(x: Value) -> Value:
    return (x + ROUNDER).view(I32) - ROUNDER_BITS


def exp2(x: Value) -> Value:
    """2**x, to about 2e-7 of its size. It is exactly 1 at 0 and exactly 0 from -127 down, and keeps NaN."""
    code = x.code
    x = code.clamp(x, -127.0, 128.0)
    shifted = x + (ROUNDER + 127)  # the low bits now hold a float's biased exponent
    fraction = x - (shifted - (ROUNDER + 127))
    series = code.value(math.log(2) ** 6 / math.factorial(6), F32)
    for power in reversed(range(6)):
        series = code.fma(series, fraction, math.log(2) ** power / math.factorial(power))
    return series * (shifted.view(I32) << 23).view(F32)


def tanh(x: Value) -> Value:
    """To about 2e-7."""
    return 1.0 - 2.0 / (exp2(x * (2 * LOG2_E)) + 1.0)
