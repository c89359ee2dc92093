"""The scalar functions that an expression may call, and how ATen's pointwise ops are spelled in them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from ..torch_private import OpOverload, schema

aten = torch.ops.aten
T = TypeVar("T")


@dataclass(frozen=True)
class Function:
    operands: int
    eager: Callable[..., torch.Tensor]
    cuda: str | None = None  # None: printed as what PyTorch decomposes it into
    boolean: bool = False
    constants: int = 0  # numbers that follow the operands, such as softplus's threshold


def _power(base: torch.Tensor, exponent: float) -> torch.Tensor:
    return torch.pow(base, exponent)


def _prelu(x: torch.Tensor, slope: torch.Tensor) -> torch.Tensor:
    """The inner choice keeps an infinite x out of the slope's gradient."""
    return torch.where(x > 0, x, slope * torch.where(x > 0, 0.0, x))


def _drop(x: torch.Tensor, noise: torch.Tensor, probability: float) -> torch.Tensor:
    """As in eager, a NaN that is dropped stays one."""
    return x * (noise >= probability).to(x.dtype) * (1 / (1 - probability))


def _norm_root(squares: torch.Tensor) -> torch.Tensor:
    """The square root inside a norm, whose gradient at zero is zero."""
    zero = squares == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, squares).sqrt())


def _loss(op: Callable[..., torch.Tensor], *options: Any) -> Callable[..., torch.Tensor]:
    """The loss of each element. `options` are the op's arguments between the target and the reduction."""
    return lambda x, target, *constants: op(*torch.broadcast_tensors(x, target), *options, 0, *constants)


_INVERSES = "acos acosh asin asinh atan atanh"
_LIBM = f"{_INVERSES} cosh erf erfc erfinv exp exp2 expm1 log log10 log1p log2 rsqrt sinh sqrt tan tanh"
_ACTIVATIONS = "gelu hardsigmoid hardswish log_sigmoid logit mish relu silu sinc"
_SELU = 1.6732632423543772, 1.0507009873554805  # alpha and scale
_HIGHEST_ORDER = 6  # of a polygamma function
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

ROUNDINGS = {torch.float16: "round_to_half", torch.bfloat16: "round_to_bfloat16"}

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, torch.add, "{0} + {1}"),
    "sub": Function(2, torch.sub, "{0} - {1}"),
    "mul": Function(2, torch.mul, "{0} * {1}"),
    "div": Function(2, torch.div, "{0} / {1}"),
    "neg": Function(1, torch.neg, "-{0}"),
    "abs": Function(1, torch.abs, "fabsf({0})"),
    "sign": Function(1, torch.sign, "float({0} > 0.0f) - float({0} < 0.0f)"),
    "reciprocal": Function(1, torch.reciprocal, "reciprocal({0})"),
    "sigmoid": Function(1, torch.sigmoid, "sigmoid({0})"),
    "sin": Function(1, torch.sin, "wave({0}, false{angles})"),
    "cos": Function(1, torch.cos, "wave({0}, true{angles})"),
    "floor": Function(1, torch.floor, "floorf({0})"),
    "ceil": Function(1, torch.ceil, "ceilf({0})"),
    "round": Function(1, torch.round, "rintf({0})"),
    "trunc": Function(1, torch.trunc, "truncf({0})"),
    "pow": Function(2, torch.pow, "powf({0}, {1})"),
    "power": Function(1, _power, "powf({0}, {1})", constants=1),
    "remainder": Function(1, torch.remainder, "floored_remainder({0}, {1})", constants=1),
    "fmod": Function(1, torch.fmod, "fmodf({0}, {1})", constants=1),
    "atan2": Function(2, torch.atan2, "atan2f({0}, {1})"),
    "hypot": Function(2, torch.hypot, "hypotf({0}, {1})"),
    "lgamma": Function(1, torch.lgamma, "log_gamma({0})"),
    "digamma": Function(1, torch.digamma, "digamma({0})"),
    "polygamma": Function(1, lambda x, order: x.polygamma(int(order)), "polygamma({0}, int({1}))", constants=1),
    "maximum": Function(2, torch.maximum, "max_or_nan({0}, {1})"),
    "minimum": Function(2, torch.minimum, "min_or_nan({0}, {1})"),
    "clamp_min": Function(1, torch.clamp_min, "max_or_nan({0}, {1})", constants=1),
    "clamp_max": Function(1, torch.clamp_max, "min_or_nan({0}, {1})", constants=1),
    # The clamps with tensors for bounds. At a tie, they differ from `maximum` and `minimum` in their gradients.
    "at_least": Function(2, torch.clamp_min, "max_or_nan({0}, {1})"),
    "at_most": Function(2, torch.clamp_max, "min_or_nan({0}, {1})"),
    "between": Function(3, torch.clamp, "min_or_nan(max_or_nan({0}, {1}), {2})"),
    "where": Function(3, lambda test, a, b: torch.where(test.bool(), a, b), "{0} ? {1} : {2}"),
    "detach": Function(1, torch.detach, "{0}"),
    "real": Function(1, lambda test: test.float(), "float({0})"),
    "round_to_half": Function(1, lambda x: x.half().to(x.dtype), "float(__half({0}))"),
    "round_to_bfloat16": Function(1, lambda x: x.bfloat16().to(x.dtype), "float(__nv_bfloat16({0}))"),
    "isnan": Function(1, torch.isnan, "isnan({0})", boolean=True),
    "isinf": Function(1, torch.isinf, "isinf({0})", boolean=True),
    "logical_and": Function(2, torch.logical_and, "{0} && {1}", boolean=True),
    "logical_or": Function(2, torch.logical_or, "{0} || {1}", boolean=True),
    "logical_not": Function(1, torch.logical_not, "!{0}", boolean=True),
    **{name: Function(1, getattr(torch, name), name + "f({0})") for name in _LIBM.split()},
    **{name: Function(2, getattr(torch, name), f"{{0}} {sign} {{1}}", True) for name, sign in _COMPARISONS.items()},
    **{name: Function(1, getattr(aten, name)) for name in _ACTIVATIONS.split()},
    **{name: Function(1, getattr(aten, name), constants=1) for name in ("hardshrink", "softshrink")},
    "threshold": Function(1, aten.threshold, constants=2),
    "nan_to_num": Function(1, torch.nan_to_num, constants=3),
    "prelu": Function(2, _prelu),
    "drop": Function(2, _drop, constants=1),
    "lerp": Function(3, torch.lerp),
    "elu": Function(1, aten.elu, constants=3),
    "hardtanh": Function(1, aten.hardtanh, constants=2),
    "leaky_relu": Function(1, aten.leaky_relu, constants=1),
    "softplus": Function(1, aten.softplus, constants=2),
    "gelu_tanh": Function(1, lambda x: aten.gelu(x, approximate="tanh")),
    "clamp": Function(1, torch.clamp, constants=2),
    "logaddexp": Function(2, torch.logaddexp),
    "norm_root": Function(1, _norm_root),
    "xlogy": Function(2, torch.xlogy),
    "bce": Function(2, _loss(aten.binary_cross_entropy, None)),
    "bce_with_logits": Function(2, _loss(aten.binary_cross_entropy_with_logits, None, None)),
    "huber": Function(2, _loss(aten.huber_loss), constants=1),
    "smooth_l1": Function(2, _loss(aten.smooth_l1_loss), constants=1),
}
COMMUTATIVE = frozenset({"add", "mul", "maximum", "minimum", "eq", "ne", "logical_and", "logical_or"})

_ALIASES = {
    "_prelu_kernel": "prelu",
    "absolute": "abs",
    "arctan2": "atan2",
    "clip": "clamp",
    "divide": "div",
    "max": "maximum",
    "min": "minimum",
    "multiply": "mul",
    "negative": "neg",
    "sgn": "sign",
    "special_digamma": "digamma",
    "special_erf": "erf",
    "special_erfc": "erfc",
    "special_erfinv": "erfinv",
    "special_exp2": "exp2",
    "special_expit": "sigmoid",
    "special_expm1": "expm1",
    "special_gammaln": "lgamma",
    "special_logit": "logit",
    "special_polygamma": "polygamma",
    "special_psi": "digamma",
    "special_sinc": "sinc",
    "special_log1p": "log1p",
    "special_xlogy": "xlogy",
    "subtract": "sub",
    "true_divide": "div",
    **{f"arc{name[1:]}": name for name in _INVERSES.split()},
}
_ON_BOOLEANS = {
    "__and__": "logical_and",
    "__or__": "logical_or",
    "add": "logical_or",
    "bitwise_and": "logical_and",
    "bitwise_not": "logical_not",
    "bitwise_or": "logical_or",
    "mul": "logical_and",
}


def all_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """A call's arguments in the order of the op's schema, with the defaults filled in."""
    return [*args, *(kwargs.get(arg.name, arg.default_value) for arg in schema(op).arguments[len(args) :])]


def named_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {arg.name: x for arg, x in zip(schema(op).arguments, all_arguments(op, args, kwargs), strict=True)}


def spell(name: str, arguments: Sequence[Any], boolean: bool, call: Callable[..., T]) -> T | None:
    """Writes the ATen op `name` as `call(function, *arguments)`, or gives None if it is not among our functions.

    `arguments` are all of the op's; each is a Python constant or something that `call` understands.
    `boolean` says that the result is. Only spellings that agree in value and gradient are merged.
    """

    def scaled(value: Any, factor: Any) -> Any:
        return value if is_number(factor) and factor == 1 else call("mul", value, factor)

    name = _ALIASES.get(name, name)
    if boolean:
        name = _ON_BOOLEANS.get(name, name)
    match name, *arguments:
        case "add" | "sub", a, b, alpha:
            return call(name, a, scaled(b, alpha))
        case "logical_or", a, b, 1:  # `add` with its alpha
            return call(name, a, b)
        case "rsub", a, b, alpha:
            return call("sub", b, scaled(a, alpha))
        case "addcmul" | "addcdiv", base, a, b, factor:
            return call("add", base, scaled(call(name.removeprefix("addc"), a, b), factor))
        case "div", a, b, None:
            return call("div", a, b)
        case ("square", x) | ("pow", x, 2):
            return call("mul", x, x)
        case "pow", x, 1:
            return call("mul", x, 1)
        case "pow", x, 3:
            return call("mul", call("mul", x, x), x)
        case "pow", x, -2:
            return call("reciprocal", call("mul", x, x))
        case "pow", x, 0.5 | -0.5 | -1 as exponent:
            return call({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent], x)
        case "pow", x, exponent if is_number(exponent):
            return call("power", x, exponent)
        case "clamp", x, low, None:
            return spell("clamp_min", [x, low], boolean, call)
        case "clamp", x, None, high:
            return spell("clamp_max", [x, high], boolean, call)
        case "clamp_min" | "clamp_max", x, bound if not is_number(bound):
            return call("at_least" if name == "clamp_min" else "at_most", x, bound)
        case "clamp", x, low, high if not (is_number(low) and is_number(high)):
            return call("between", x, low, high)
        case "selu", x:
            return call("elu", x, *_SELU, 1)
        case "celu", x, float(alpha) | int(alpha) if alpha:
            return call("elu", x, alpha, 1, 1 / alpha)
        case "special_ndtr", x:
            return call("mul", call("add", call("erf", call("mul", x, math.sqrt(0.5))), 1), 0.5)
        case "polygamma", int(order), x:
            return call("polygamma", x, order) if 0 < order <= _HIGHEST_ORDER else None
        case "logit", x, None:
            return call("logit", x)
        case "logit", x, float(eps) if 0 <= eps < 0.5:
            return call("logit", call("clamp", x, eps, 1 - eps))
        case "isfinite", x:
            return call("logical_not", call("logical_or", call("isnan", x), call("isinf", x)))
        case "remainder" | "fmod", x, divisor if is_number(x) or divisor == 0:
            return None
        case "relu6", x:
            return call("hardtanh", x, 0, 6)
        case "gelu", x, approximate:
            return call("gelu_tanh" if approximate == "tanh" else "gelu", x)
        case "masked_fill", x, mask, value:
            return call("where", mask, value, x)
    function = FUNCTIONS.get(name)
    if function is None or function.boolean != boolean or len(arguments) != function.operands + function.constants:
        return None
    operands, constants = arguments[: function.operands], arguments[function.operands :]
    if any(isinstance(x, str | list | tuple | None) for x in operands) or not all(map(is_number, constants)):
        return None
    return call(name, *arguments)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float)
