"""Runs a program compiled and eagerly, and says how the two differ."""

import contextlib
import itertools
import linecache
import sys
import types
import warnings
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import torch._inductor.config
from torch import nn
from watch import Watched

PATHS = ("direct", "inductor", "eager")
REFUSAL = "modified by an inplace operation"

# By whether autocast is on: a little more than the rounding error of a few layers, relative to a tensor's norm.
_ROUNDING = {False: 2e-5, True: 2**-7}
_SHAKES = 12
_MARGIN = 4
_ATOMIC_REPEATS = 32  # since atomics often add in the same order twice
_STEP = 2e-3  # short enough to cross few kinks, and long enough for the change of a loss to show in float32

# Inductor still partitions the graph, runs its passes and reuses memory, but calls PyTorch's kernels.
_WITHOUT_CODEGEN = {"fallback_by_default": True}

_numbers = itertools.count()


class Difference(NamedTuple):
    kind: str  # error, warning, twice, form, output, gradient, final, slope, memory or repeat
    subject: tuple[str, ...]  # the names of the results that differ
    detail: str


@dataclass
class Trial:
    """One compilation of a program."""

    path: str
    options: dict
    families: set[str]  # whose ops are in the compiled graphs
    differences: list[Difference]
    inherited: list[Difference] = field(default_factory=list)  # those that PyTorch's own backend shows too


@contextlib.contextmanager
def _loaded(program):
    module, text = types.ModuleType(f"program_{next(_numbers)}"), program.script()
    file = f"{module.__name__}.py"
    sys.modules[module.__name__], linecache.cache[file] = module, (len(text), None, text.splitlines(True), file)
    try:
        exec(compile(text, file, "exec"), vars(module))
        with (
            torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False),
            torch._inductor.config.patch({"cpp.simdlen": 1}),  # scalar C++ compiles in a third of the time
        ):
            yield module
    finally:
        del sys.modules[module.__name__]
        linecache.cache.pop(file, None)


def _uncompiled(function):
    return function


def _eager(script, drawn=None, shake=None):
    """Repeats the random draws of the results `drawn`. `shake` changes the model's tensors and the inputs first."""
    model, inputs = script.build()
    if shake:
        shake(x for x in (*model.parameters(), *model.buffers(), *inputs.values()) if x.is_floating_point())
    script.DRAWN = drawn or {}
    try:
        return script.train(model, inputs, _uncompiled)
    finally:
        script.DRAWN = {}


def _identical(a, b):
    return a is b or (a is not None and b is not None and torch.equal(a.detach(), b.detach()))


def is_valid(program):
    """Whether eager gives finite results, with gradients that the writes between the passes do not change."""
    try:
        with _loaded(program) as script:
            seen = _eager(script)
    except (RuntimeError, ValueError):  # a saved tensor was written to, or there is nothing to train
        return False
    if not all(x is None or x.detach().abs().max() < 1e6 for x in seen.values()):
        return False
    if not program.between:
        return True
    with _loaded(replace(program, between=())) as script:
        return all(_identical(x, seen[name]) for name, x in _eager(script).items() if name.startswith("gradient"))


def _size(x):
    return x.detach().double().square().mean().sqrt().item()


def _distance(a, b):
    return _size(a.detach().double() - b.detach().double())


def _shake(seed, amount):
    def shake(tensors):
        for i, x in enumerate(tensors):
            generator = torch.Generator(x.device).manual_seed(1000 * seed + i)
            x.data.mul_(1 + amount * torch.randn(x.shape, generator=generator, device=x.device))

    return shake


def _form(x):
    return None if x is None else f"{x.dtype}{list(x.shape)}{', requires grad' * x.requires_grad}"


def _wrong_forms(found, expected):
    for name, x in expected.items():
        if _form(found[name]) != _form(x):
            yield Difference("form", (name,), f"is {_form(found[name])}, and in eager {_form(x)}")


def _wrong_values(program, script, found, expected):
    """A result may be as far from eager's as rounding-sized changes of the inputs and weights move that, with a margin.

    Each change is made in both directions, so one of the two crosses a ReLU's kink or a pool's tie that is close.
    Under autocast it may also be as far as eager is from float32, since no such change moves the loss's own gradient.
    """
    errors, rounding = {}, _ROUNDING[program.autocast]
    largest = max(
        (_size(x) for name, x in expected.items() if name.startswith("gradient") and x is not None), default=0
    )
    for name, x in expected.items():
        if x is not None and _form(found[name]) == _form(x):
            # A gradient that cancels, such as a bias's before a norm, keeps the rounding errors of its terms.
            scale = _size(x) + (0 if name.startswith("output") else largest / 10 if "gradient" in name else 0)
            if not (error := _distance(found[name], x)) <= rounding * scale:
                errors[name] = error
    if errors and program.autocast:
        # Without its casts, eager may save a tensor that the program writes to.
        with _loaded(replace(program, autocast=False, between=())) as wide, contextlib.suppress(RuntimeError):
            exact = {k: x for k, x in _eager(wide, found).items() if not (program.between and k.startswith("final"))}
            near = {k for k in errors.keys() & exact.keys() if errors[k] <= _MARGIN * _distance(exact[k], expected[k])}
            errors = {k: error for k, error in errors.items() if k not in near}
    for seed, sign in itertools.product(range(_SHAKES), (1, -1)):
        if not errors:
            break
        shaken = _eager(script, found, _shake(seed, sign * rounding))
        errors = {k: error for k, error in errors.items() if not error <= _MARGIN * _distance(shaken[k], expected[k])}
    for name, error in errors.items():
        yield Difference(
            name.split()[0], (name,), f"is off by {error:.2g}, where eager's is {_size(expected[name]):.2g}"
        )


def _slope_ratio(script, compiler, seen):
    """The loss's slope along the gradient, by central differences with the same seed, over the gradient's norm."""
    gradients = {k.removeprefix("gradient "): x for k, x in seen.items() if k.startswith("gradient") and x is not None}
    norm = sum(x.double().square().sum() for x in gradients.values()).sqrt()

    def loss(step):
        model, inputs = script.build()
        leaves = inputs | dict(model.named_parameters())
        for name, gradient in gradients.items():
            leaves[name].data.add_(gradient * (step / norm))
        return script.train(model, inputs, compiler)["loss"].double()

    return ((loss(_STEP) - loss(-_STEP)) / (2 * _STEP * norm)).item()


def _wrong_slope(script, compiler, found, expected):
    """For masks that eager cannot repeat. A backward pass with a mask of its own gives a ratio of about a half.

    Eager's ratio is not 1 either if a hook or a detached value changes the gradient, and then nothing is known.
    """
    if abs(_slope_ratio(script, _uncompiled, expected) - 1) < 0.005:
        ratio = _slope_ratio(script, compiler, found)
        if not abs(ratio - 1) < 0.1:
            yield Difference("slope", ("loss",), f"changes {ratio:.2f} times as fast as the gradient says")


def _overlap(a, b):
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    marks = torch.zeros(a.untyped_storage().nbytes() // a.itemsize, dtype=torch.bool)
    marks.as_strided(a.shape, a.stride(), a.storage_offset()).fill_(True)
    return marks.as_strided(b.shape, b.stride(), b.storage_offset()).any().item()


def _wrong_sharing(found, expected):
    names = [name for name in expected if expected[name] is not None and found[name] is not None]
    for a, b in itertools.combinations(names, 2):
        if (shared := _overlap(found[a], found[b])) != _overlap(expected[a], expected[b]):
            yield Difference("memory", (a, b), "share memory, unlike in eager" if shared else "share it only in eager")


def _wrong_draws(program, script, found):
    """Eager repeats whatever was drawn, so the draws must look like its own."""
    own = _eager(script) if program.draws else {}
    for name in (f"output {x}" for x in program.draws):
        ours, theirs = ((x[name] != 0 if "dropped" in name else x[name] > 0).float().mean() for x in (found, own))
        if abs(ours - theirs) > 0.05 + 5 / own[name].numel() ** 0.5:  # seven standard deviations
            yield Difference("output", (name,), f"has a share of {ours:.2f} kept or positive, and eager {theirs:.2f}")


def _unrepeated(program, script, compiler, found, expected, repeats):
    later = [script.train(*script.build(), compiler) for _ in range(repeats)]
    names = [name for name in found if not (program.compiled_step and name.startswith("final"))]
    if changed := [name for name in names if not all(_identical(found[name], again[name]) for again in later)]:
        second = _eager(script, found)
        if all(_identical(expected[name], second[name]) for name in names):
            yield from (Difference("repeat", (name,), "changes in a second, equal run") for name in changed)


def _differences(program, backend, options=None, repeats=1):
    def compiler(function):
        return torch.compile(function, backend=backend, options=options)

    def model_only(function):  # for later runs, whose new optimizers would each be compiled
        return compiler(function) if isinstance(function, nn.Module) else function

    torch.compiler.reset()
    with _loaded(program) as script, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = script.train(*script.build(), compiler)
        except Exception as error:
            refused = type(error) is RuntimeError and REFUSAL in str(error)  # and not while compiling
            detail = f"{type(error).__name__}: {str(error).strip()[:400]}"
            allowed = refused and program.writes_callers_tensors
            differences = [] if allowed else [Difference("error", ("refusal" if refused else "exception",), detail)]
        else:
            expected = _eager(script, found)
            if program.hides_masks:
                values = _wrong_slope(script, model_only, found, expected)
            else:
                values = _wrong_values(program, script, found, expected)
            differences = [
                *values,
                *_wrong_forms(found, expected),
                *_wrong_sharing(found, expected),
                *_wrong_draws(program, script, found),
                *_unrepeated(program, script, model_only, found, expected, repeats),
            ]
    alarms = [x for x in caught if x.category.__name__ == "SafetyWarning" or "does not build" in str(x.message)]
    return differences + [Difference("warning", (x.category.__name__,), str(x.message)) for x in alarms[:1]]


def attempt(program, options):
    backend = Watched()
    differences = _differences(program, backend, options or None)
    differences += [Difference("twice", (name,), "is read by a fused op and another layer") for name in backend.doubled]
    path = "direct" if backend.direct else options.get("remainder", "inductor")
    if path == "direct":  # where the remainder plays no part
        options = {key: value for key, value in options.items() if key != "remainder"}
    return Trial(path, options, backend.families, differences)


def blamed(program, trial):
    """Sets apart the differences that PyTorch shows without this backend."""
    if all(x.kind in ("twice", "warning") for x in trial.differences):
        return trial
    options = {key: value for key, value in trial.options.items() if key in _WITHOUT_CODEGEN}
    backend = "aot_eager" if trial.path == "eager" else "inductor"
    repeats = _ATOMIC_REPEATS if any(x.kind == "repeat" for x in trial.differences) else 1
    theirs = {x[:2] for x in _differences(program, backend, options or None, repeats)}
    # Whether `contiguous` copies follows the strides that PyTorch infers, which are wrong after a CPU's group norm.
    if trial.path != "eager" and not torch.cuda.is_available() and any(x.kind == "memory" for x in trial.differences):
        theirs |= {x[:2] for x in _differences(program, "aot_eager") if x.kind == "memory"}
    own, inherited = ([x for x in trial.differences if (x[:2] in theirs) == shared] for shared in (False, True))
    return replace(trial, differences=own, inherited=inherited)


def trials(program, paths=PATHS, always=True, codegen=True):
    """One for each of the paths that the program can take. If nothing fuses, Inductor's is PyTorch's alone."""
    options = {"fuse": "always"} if always else {}
    if "default" in paths:  # the one path that the program takes by itself
        yield blamed(program, attempt(program, options))
        return
    first = attempt(program, options | {"remainder": "eager"})
    if first.path in paths:
        yield blamed(program, first)
    if first.path == "direct":
        options["fallback_random"] = False  # Inductor's default, but any of its options rules out the direct path
        if "eager" in paths:
            yield blamed(program, attempt(program, options | {"remainder": "eager"}))
    if "inductor" in paths and first.families:
        if not (codegen or program.may_redraw):  # only generated code draws the same numbers from a seed again
            options |= _WITHOUT_CODEGEN
        yield blamed(program, attempt(program, options))
