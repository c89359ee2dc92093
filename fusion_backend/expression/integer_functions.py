"""The functions of 64-bit integers, which wrap around as eager's do. Only index code calls them."""

import operator

from torch import Tensor

from .functions import FUNCTIONS, Function

INTEGER_FUNCTIONS = {
    "long": Function(1, Tensor.long, "i64({0})"),
    "wrapping_add": Function(2, operator.add, "i64(u64({0}) + u64({1}))"),
    "wrapping_sub": Function(2, operator.sub, "i64(u64({0}) - u64({1}))"),
    "wrapping_mul": Function(2, operator.mul, "i64(u64({0}) * u64({1}))"),
    "bit_and": Function(2, operator.and_, "{0} & {1}"),
    "bit_or": Function(2, operator.or_, "{0} | {1}"),
    "bit_xor": Function(2, operator.xor, "{0} ^ {1}"),
    # These take a constant that is positive, and for a shift below 64.
    "modulo": Function(1, operator.mod, "{0} % {1} + ({0} % {1} < 0 ? {1} : 0)", constants=1),
    "floor_divide": Function(1, operator.floordiv, "{0} / {1} - ({0} % {1} < 0)", constants=1),
    "shift_left": Function(1, operator.lshift, "i64(u64({0}) << {1})", constants=1),
    "shift_right": Function(1, operator.rshift, "{0} >> {1}", constants=1),
}
INDEX_FUNCTIONS = {name: x for name, x in FUNCTIONS.items() if x.cuda} | INTEGER_FUNCTIONS
