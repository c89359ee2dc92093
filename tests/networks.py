"""Row programs for the ops of `linear` and `vae`, and what the interpreter computes for them in float64."""

import torch
from support import DEVICE, launches_on

from fusion_backend.pattern import ROWS, Expression, RowProgram, interpret
from fusion_backend.rows.ir import ANY, FACTOR_DTYPES, Emitter, MapBuilder
from fusion_backend.rows.text import recipe

MULTIPROCESSORS = torch.cuda.get_device_properties(0).multi_processor_count if DEVICE == "cuda" else 2
SOME, MANY = 20 * MULTIPROCESSORS + 3, 300 * MULTIPROCESSORS + 5
TOLERANCE = {"float32": 4e-6, "tf32": 2e-3, "float16": 3e-3, "bfloat16": 2.5e-2}
SETTINGS = {
    "float32": ("float32", torch.float32),
    "tf32": ("tf32", torch.float32),
    "float16": ("float16", torch.float16),
    "autocast": ("bfloat16", torch.float32),
}

BIAS = "(y, b) t0 = add(y, b); return t0"
RELU = "(y, b) t0 = add(y, b); t1 = relu(t0); return t1"
TANH = "(y, b) t0 = add(y, b); t1 = tanh(t0); return t1"
DROPPED = "(y, b, noise) t0 = add(y, b); t1 = tanh(t0); t2 = drop(t1, noise, 0.3); return t2"
NORMED = "(y, g, b) t0 = mul(y, g); t1 = add(t0, b); t2 = tanh(t1); return t2"
GATED = "(y, b, gate) t0 = add(y, b); t1 = mul(t0, gate); return t1"
SILU = "(y, b) t0 = add(y, b); t1 = silu(t0); return t1"
ERROR = "(y, b, x) t0 = add(y, b); t1 = sub(t0, x); t2 = mul(t1, t1); return t2"
SAMPLE = (
    "(y, b, mean, noise) t0 = add(y, b); t1 = mul(t0, 0.5); t2 = exp(t1); t3 = mul(t2, noise); t4 = add(mean, t3); "
    "t5 = exp(t0); t6 = mul(mean, mean); t7 = add(t5, t6); t8 = sub(t7, t0); return t4, t8"
)
HASHED = (
    "(x, prime) t0 = floor(x); t1 = sub(x, t0); t2 = long(t0); t3 = wrapping_mul(t2, prime); t4 = floor_divide(t3, 7); "
    "t5 = modulo(t4, 99); t6 = wrapping_sub(t5, 50); return t6, t1"
)


class Net(Emitter):
    """Collects layers. `dtype` is that of the inputs, and `tensors` has one for each."""

    def __init__(self, rows, precision="float32", dtype=torch.float32, device="cpu"):
        super().__init__()
        self.rows, self.precision, self.dtype, self.device = rows, precision, dtype, device
        self.tensors, self.outputs, self.sizes = {}, (), []

    def input(self, *shape, scale=1.0, layout=lambda x: x, grad=True):
        """The shape may start with ROWS."""
        x = self.value(self.dtype, shape)
        tensor = layout((scale * torch.randn(x.sized(self.rows), device=self.device)).to(self.dtype))
        self.tensors[x] = tensor.requires_grad_(grad)
        return x

    def noise(self, width):
        seed = self.value(torch.int64, ())
        self.tensors[seed] = torch.randint(1 << 62, (), device=self.device)
        return self.emit("rand", [seed], torch.float32, (ROWS, width), stream=len(self.tensors))

    def lookup(self, width, count=1, layout=lambda x: x, height=50, **attributes):
        table, index = self.value(self.dtype, (ANY, width)), self.value(torch.int64, (ROWS, count))
        self.tensors[table] = layout(torch.randn(height, width, device=self.device).to(self.dtype)).requires_grad_()
        least = -height if attributes.get("wraps") else 0
        self.tensors[index] = torch.randint(least, height, (count, self.rows), device=self.device).T
        return self.emit("lookup", [table, index], self.dtype, (ROWS, count * width), **attributes)

    def interpolation(self, width, fields, layout=lambda x: x):
        """Between two places that a hash gives. Its products wrap around, and some places are negative."""
        table = self.value(self.dtype, (ANY, width))
        self.tensors[table] = layout(torch.randn(50, width, device=self.device).to(self.dtype)).requires_grad_()
        position, primes = self.value(torch.float32, (ROWS, fields)), self.value(torch.int64, (2,))
        self.tensors[position] = 99 * torch.randn(fields, self.rows, device=self.device).T
        self.tensors[primes] = torch.tensor([2**62 + 1, 2654435761], device=self.device)
        walks = {"terms": 2, "starts": (0, 0), "field_steps": (1, 0), "term_steps": (0, 1)}
        code = Expression.parse(HASHED, is_index_code=True)
        operands, shape = [table, position, primes], (ROWS, fields * width)
        return self.emit("lookup", operands, self.dtype, shape, wraps=True, **walks, expression=code)

    def repeat(self, width, times, period=None):
        table = self.value(self.dtype, (ANY, width))
        self.tensors[table] = torch.randn(period or self.rows // times, width, device=self.device).to(self.dtype)
        return self.emit("repeat", [table], self.dtype, (ROWS, width), times=times, period=period)

    def by_index(self, x, kind="sum", height=30, wraps=None):
        """The last row of the table gets nothing."""
        index = self.value(torch.int64, (ROWS, 1))
        self.tensors[index] = torch.randint(height - 1, (self.rows, 1), device=self.device) - height * bool(wraps)
        self.sizes.append(height)
        how = {"kind": kind, "height": len(self.sizes), "empty": None if kind == "sum" else "0.5", "wraps": wraps}
        self.outputs = (self.emit("index_reduce", [x, index], torch.float32, (ANY, x.width), **how),)
        return self

    def by_group(self, x, size, kind="sum", first=None):
        self.outputs = (self.emit("group_reduce", [x], x.dtype, (ANY, x.width), kind=kind, size=size, first=first),)
        return self

    def size(self, size):
        self.sizes.append(size)
        return self.emit("size", [], torch.float32, (), index=len(self.sizes))

    def map(self, text, operands, shape, dtypes):
        code, expression = MapBuilder(), Expression.parse(text)
        outputs = code.inline(expression, [code.read(x) for x in operands])
        self.add(code.instruction({self.value(dtype, shape): y for dtype, y in zip(dtypes, outputs)}))
        self.outputs = self.instructions[-1].results
        return self.outputs[0] if len(self.outputs) == 1 else self.outputs

    def layer(self, pieces, width, text=TANH, operands=None, dtype=None, **weight):
        depth = sum(x.width for x in pieces)
        w = self.input(width, depth, scale=depth**-0.5, **weight)
        operands = [self.input(width, scale=0.3)] if operands is None else operands
        operands = [*operands, self.noise(width)] if "drop" in text else operands
        y = self.emit("matmul", [w, *pieces], torch.float32, (ROWS, width))
        return self.map(text, [y, *operands], y.shape, [dtype or FACTOR_DTYPES[self.precision]] * 2)

    def sum(self, x, kept):
        return self.emit("sum", [x], torch.float32, {"": (), "rows": (ROWS,), "columns": (x.width,)}[kept])

    def end_in_sums(self, values, kept):
        sums = [self.sum(*each) for each in zip(values, kept)]
        self.outputs = tuple(self.cast(x, torch.float32) for x in sums)
        return self

    def mlp(self, *widths, text=TANH, **first):
        x = self.input(ROWS, widths[0], **first)
        for width in widths[1:-1]:
            x = self.layer([x], width, text)
        self.layer([x], widths[-1], BIAS)
        return self

    def normed(self, *widths, text=NORMED):
        """An MLP with a layer norm after each hidden layer."""
        x = self.input(ROWS, widths[0])
        for width in widths[1:-1]:
            hidden = self.layer([x], width, BIAS)
            y = self.emit("layer_norm", [hidden], torch.float32, hidden.shape, eps=0.01)
            x = self.map(text, [y, self.input(width), self.input(width, scale=0.3)], y.shape, [torch.float32])
        self.layer([x], widths[-1], BIAS)
        return self

    def gated(self, inputs, hidden, outputs=None):
        x = self.input(ROWS, inputs)
        gate = self.layer([x], hidden, SILU)
        x = self.layer([x], hidden, GATED, [self.input(hidden, scale=0.3), gate])
        if outputs:
            self.layer([x], outputs, BIAS)
        return self

    def tied(self, width, turns, cut=False):
        """One layer, again and again. With `cut`, it reads its first input in two pieces."""
        pieces = [self.input(ROWS, n) for n in ((3, width - 3) if cut else (width,))]
        w, b = self.input(width, width, scale=width**-0.5), self.input(width, scale=0.3)
        for _ in range(turns):
            y = self.emit("matmul", [w, *pieces], torch.float32, (ROWS, width))
            pieces = [self.map(TANH, [y, b], y.shape, [FACTOR_DTYPES[self.precision]])]
        return self

    def edges(self, width, hidden):
        """An MLP on the two ends of each edge, and on the edge's own values."""
        pieces = [self.lookup(width, wraps=True), self.lookup(width, padding=3), self.input(ROWS, width)]
        self.layer([self.layer(pieces, hidden)], width, GATED, [self.input(width), pieces[0]])
        return self

    def messages(self, width, hidden, kind="sum"):
        """Likewise, and its results go to the nodes."""
        pieces = [self.lookup(width, atomic=True), self.input(ROWS, width)]
        return self.by_index(self.layer([self.layer(pieces, hidden)], width), kind)

    def field(self, width, levels):
        self.layer([self.layer([self.interpolation(width, levels)], 64)], 3, BIAS)
        return self

    def sets(self, width, size, kind="sum"):
        """An MLP on the members of each set, which share a vector, and a pool."""
        x = self.layer([self.input(ROWS, 3)], width, GATED, [self.input(width), self.repeat(width, size)])
        return self.by_group(self.layer([x], width), size, kind)

    def nerf(self):
        x = position = self.input(ROWS, 63, grad=False)
        for i in range(8):
            x = self.layer([position, x] if i == 5 else [x], 256)
        self.layer([x], 4, BIAS)
        return self

    def vae(self, features, hidden, latent, kept=("", "")):
        """A conditional one. `kept` is for the sums of the KL term and of the error."""
        x, label = self.input(ROWS, features), self.input(ROWS, 3, grad=False)
        h = self.layer([x, label], hidden)
        mean = self.layer([h], latent, BIAS)
        operands = [self.input(latent, scale=0.3), mean, self.input(ROWS, latent, grad=False)]
        z, kl = self.layer([h], latent, SAMPLE, operands, torch.float32)
        h = self.layer([z, label], hidden)
        error = self.layer([h], features, ERROR, [self.input(features, scale=0.3), x], torch.float32)
        return self.end_in_sums((kl, error), kept)

    @property
    def program(self):
        return RowProgram(self.precision, tuple(self.tensors), tuple(self.instructions), tuple(self.outputs))

    @property
    def arguments(self):
        """Those of a kernel op."""
        return list(self.tensors.values()), [self.rows, *self.sizes], recipe(self.program)

    def fused(self, recompute=True):
        op = torch.ops.fusion.vae if self.program.find("sum") else torch.ops.fusion.linear
        return op(*self.arguments, recompute)

    def exact(self):
        tensors, sizes, _ = self.arguments
        return interpret(self.program, [x.double() if x.is_floating_point() else x for x in tensors], sizes, exact=True)


def make(rows, setting="float32"):
    return Net(rows, *SETTINGS[setting], device=DEVICE)


def check(net, recompute=True, graded=None, layout=lambda grad: grad):
    """Compares the outputs, and the gradients that come from those outputs which `graded` picks."""
    actual, expected = net.fused(recompute), net.exact()
    leaves = [tensor for tensor in net.tensors.values() if tensor.requires_grad]
    graded = range(len(actual)) if graded is None else graded
    grads = [layout(torch.randn_like(actual[i])) for i in graded]
    actual += torch.autograd.grad([actual[i] for i in graded], leaves, grads, allow_unused=True)
    expected += torch.autograd.grad(
        [expected[i] for i in graded], leaves, [g.double() for g in grads], allow_unused=True
    )
    for i, (got, true) in enumerate(zip(actual, expected)):
        assert (got is None) == (true is None), i
        if got is not None:
            assert got.shape == true.shape, i
            # A sum of a few numbers may cancel, so its error is held against the size of its terms.
            size = max(true.double().norm(), net.rows**0.5 * (true.numel() < 8))
            assert (got.double() - true).norm() <= TOLERANCE[net.precision] * size, i


def planned_launches(gpu, net, recompute):
    """The launches of a training step on that GPU. The network's tensors are on the meta device."""
    return launches_on(gpu, lambda: net.fused(recompute))
