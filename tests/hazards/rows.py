"""Code that looks like work along a row, and values at which that could go wrong."""

import torch
import torch.nn.functional as F
from along_rows import WIDTH, Between, grid, inputs
from casebook import entry, variant, variants
from expectations import LINEAR, never, runs
from scaffolds import Net

inf, nan = torch.inf, torch.nan

# As many rows as columns, so that no shape tells the two apart.
ACROSS_THE_ROWS = {
    "softmax": lambda h: h.softmax(0),
    "cumsum": lambda h: h.cumsum(0),
    "a mean": lambda h: h - h.mean(0),
    "a mean without keepdim": lambda h: h - h.mean(1)[:WIDTH],
    "max": lambda h: h - h.max(0).values,
    "flip": lambda h: h.flip(0) * h,
    "roll": lambda h: h.roll(1, 0) + h.roll(1),
    "a transpose": lambda h: h[:WIDTH] * h[:WIDTH].T,
    "a slice": lambda h: h[1:] - h[:-1],
    "a cat": lambda h: torch.cat([h, h.sin()]),
    "pairs": lambda h: (h[:, None, :2] - h[None, :WIDTH, :2]).square().sum(2),
    "a reshape": lambda h: h.view(WIDTH, -1).t().softmax(1),
    "gather": lambda h: h.gather(0, h.argmax(0, keepdim=True)) + h,
    "a gather from the first row": lambda h: h.gather(1, h[:1].argmax(1, keepdim=True)) + h,
    "a repeat": lambda h: h.repeat(2, 1),
    "pad": lambda h: F.pad(h, (0, 0, 1, 0)),
    "diff": lambda h: h.diff(dim=0),
    "a list": lambda h: h[[3, 1, 2], :] * h[[0]],
    "take_along_dim": lambda h: h.take_along_dim(h.argmax(0, keepdim=True), 0) + h,
    "scatter_add": lambda h: h.scatter_add(0, h.argmax(0, keepdim=True), h[:1]),
    "a search among the rows": lambda h: h * torch.bucketize(h, h[:, 0].exp().cumsum(0)),
    "cosine_similarity": lambda h: h * F.cosine_similarity(h, h.sin(), 0),
}


@variants(ACROSS_THE_ROWS, runs(LINEAR), one_in=2)
def across_the_rows(function):
    return Between(lambda net, h, x, label: function(h)), inputs(WIDTH)


INTEGERS = {
    "a large sum": lambda label: label + 2**24 == 2**24 + 1,
    "a large product": lambda label: label.clamp(0, 3) * 2**23 + 1 - label.clamp(0, 3) * 2**23,
    "two large numbers": lambda label: label + 2**40 > label.flip(0) + 2**40,
    "a quotient": lambda label: (label - 2) // 2,
    "a remainder": lambda label: (label.clamp(0, 3) - 2) % 3,
    "bits": lambda label: label & 2,
    "int32": lambda label: label.int() * 2,
}


@variants(INTEGERS, runs(LINEAR), one_in=2)
def integers_that_floats_cannot_compute(function):
    return Between(lambda net, h, x, label: h * function(label)[:, None]), inputs()


def _seen_by_a_view(net, h, x, label):
    y = h * 2
    first = y[:, :4]
    y[:, 2:6] = x[:, :4]
    return first * y[:, 8:]


def _read_before_and_after(net, h, x, label):
    y = h * 2
    before = y + 1
    y[:, 2:6] = x[:, :4]
    return before * y


def _through_a_later_view(net, h, x, label):
    y = h * 2
    y[:, :6] = x
    grid(y).mul_(3)
    return y + 1


def _kept_part(net, h, x, label):
    y = h * 2
    part = y[:, :6].add_(x)
    y[:, 3:9] = x
    return part + y[:, 6:]


def _without_gradients(net, h, x, label):
    y = h * 2
    with torch.no_grad():
        y[:, :6] = x
    return y + 1


def _overwritten_whole(net, h, x, label):
    y = net.vector * h
    y[:, :6], y[:, 6:] = x, h[:, :6]
    return y + 1


def _broadcast_or_cast(net, h, x, label):
    y = h * 2
    y[:, :3], y[:, 3], y[:, 4] = net.vector[:3], label, 0.5
    return y + 1


def _equal_values_twice(net, h, x, label):
    y = h * 2
    y[:, net.order.clamp(0, 3)] = h[:, :1]
    return y + 1


ASSIGNMENTS = (_seen_by_a_view, _read_before_and_after, _through_a_later_view, _kept_part, _without_gradients)
ASSIGNMENTS += (_overwritten_whole, _broadcast_or_cast, _equal_values_twice)


@variants({body.__name__[1:]: body for body in ASSIGNMENTS}, runs(LINEAR), one_in=2)
def assignment(body):
    return Between(body), inputs()


def _writes_what_a_layer_has_read(net, h, x, label):
    y = net.first(x + net.weights[:6])
    with torch.no_grad():
        net.weights.mul_(0.5)
    return y * h + net.weights


def _reads_what_was_written(net, h, x, label):
    net.weights.add_(h.detach().mean(0))
    with torch.no_grad():
        scale = net.weights.sqrt().nan_to_num()
    return h * scale


def _reads_a_layer(net, h, x, label):
    y = h.tanh()
    with torch.no_grad():
        target = h.exp()
    return y * target


def _gives_a_view(net, h, x, label):
    with torch.no_grad():
        part, scale = h[:, :3], net.vector * h
    return part * h[:, 3:6], h * scale


def _writes_to_its_result(net, h, x, label):
    with torch.no_grad():
        target = h.exp()
    return target.mul_(h) + h


def _reads_a_tensor_that_was_filled(net, h, x, label):
    y = h.new_zeros(2, *h.shape)
    y[0] = h
    with torch.no_grad():
        target = y.exp().sum(0)
    return h * target


def _turns_gradients_on(net, h, x, label):
    with torch.no_grad():
        y = h.tanh()
        with torch.enable_grad():
            scaled = y * net.vector
        return scaled, scaled * h


BLOCKS = (_writes_what_a_layer_has_read, _reads_what_was_written, _reads_a_layer)
BLOCKS += (_gives_a_view, _writes_to_its_result, _reads_a_tensor_that_was_filled, _turns_gradients_on)


@variants({body.__name__[1:]: body for body in BLOCKS}, runs(LINEAR), one_in=1)
def a_block_without_gradients(body):
    return Between(body), inputs()


@variant(runs(LINEAR), precision=torch.bfloat16)
def a_block_without_gradients_shares_a_cast_weight():
    def body(net, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype == torch.float32):
            y = F.conv1d(net.first(x)[:, None], net.w)
            with torch.no_grad():
                target = F.conv1d(x[:, None], net.w)
            return y[..., :4] * target

    return Net(body, w=(2, 1, 3)), (torch.randn(7, 6),)


SPECIAL_ROWS = torch.tensor(
    [[-inf, 0, 0, 0], [-inf] * 4, [inf, 0, 0, 0], [0, nan, 0, nan], [inf, -inf, 0, 0], [1e30, -1e30, 0, 0], [0] * 4]
)
NAMES = "softmax log_softmax logsumexp amax amin cumsum sum"
ON_SPECIAL_VALUES = {
    **{name: getattr(torch, name) for name in NAMES.split()},
    "max": lambda h, dim: h.max(dim).values,
    "argmin": lambda h, dim: h.gather(dim, h.argmin(dim, keepdim=True)),
    "a slice": lambda h, dim: h[..., 2:3] * 2,
    "pad": lambda h, dim: 1 / F.pad(h, (1, 0)),
}


@variants(ON_SPECIAL_VALUES, runs(LINEAR), one_in=2, grad=False)
def infinities_and_nan(function):
    def body(net, h, x, label):
        return (function(grid(h) + x[:, None, :4], 2),)

    x, label = inputs(len(SPECIAL_ROWS))
    x[:, :4] = SPECIAL_ROWS
    return Between(body), (x, label)


@variants({"all": entry([2] * 5), "some": entry([2, 0, 2, 1, 2])}, runs(LINEAR), one_in=1)
def ignored_labels(labels):
    def body(net, h, x, label):
        return F.cross_entropy(h, label.where(label != 2, -100), label_smoothing=0.1)

    return Between(body), (inputs(5)[0], torch.tensor(labels))


@variant(runs(LINEAR))
def a_piece_that_is_never_read_gets_zeros():
    def body(net, h, x, label):
        return torch.cat([h.tanh(), net.vector * h], 1)[:, :WIDTH].sin()

    return Between(body), inputs()


@variant(runs(LINEAR))
def an_index_that_is_returned_too():
    def body(net, h, x, label):
        value, index = h.max(1)
        return value, index, h.gather(1, index[:, None].clamp(0, 3))

    return Between(body), inputs()


class Stacked(torch.nn.Module):
    """As many networks as rows and columns."""

    def __init__(self, between):
        super().__init__()
        self.between, self.weights = between, torch.nn.ParameterList(torch.randn(4, 4, 4) / 2 for _ in range(2))
        self.plain = torch.nn.Linear(4, 4)

    def forward(self, x):
        return self.between(self, (x @ self.weights[0]).tanh(), x) @ self.weights[1]


ACROSS_THE_NETWORKS = {
    "nothing": lambda net, h, x: h,
    "a transpose": lambda net, h, x: h.transpose(0, 1),
    "another transpose": lambda net, h, x: h * h.transpose(0, 2),
    "a minimum": lambda net, h, x: h.min(0).values,
    "a mean": lambda net, h, x: h - h.mean((0, 2), keepdim=True),
    "a mean of each network": lambda net, h, x: h - h.mean((1, 2), keepdim=True),
    "a flat batch": lambda net, h, x: net.plain(h.flatten(0, 1)).view_as(h),
    "a shared layer": lambda net, h, x: net.plain(h) + net.plain(x),
    "a turned input": lambda net, h, x: h + x[:, None],
    "turned weights": lambda net, h, x: h @ net.weights[1].transpose(0, 1),
    "a part of the weights": lambda net, h, x: h * net.weights[1][:, :1] + net.weights[1][:, 0, :1, None],
}


@variants(ACROSS_THE_NETWORKS, runs(LINEAR), one_in=2)
def across_the_networks(between):
    return Stacked(between), (torch.randn(4, 4),)


@variant(runs(LINEAR))
def angles_of_every_size():
    x, label = inputs(64)
    x[:40, 0] *= 10 ** torch.linspace(0, 12, 40)
    model = Between(lambda net, h, x, label: net.first(x.sin()) * x[:, :1].cos())
    return model, (x, label)


@variant(runs(LINEAR, 2))
def a_layer_on_the_same_input_with_other_rows():
    return Net(lambda net, x: (net.first(x).tanh(), net.first(x.mean(1)).tanh())), (torch.randn(3, 7, 6),)


@variant(runs(LINEAR, 1), dynamic=True)
def rows_that_are_only_equal_as_products():
    def body(net, x, y):
        return net.second(net.first(x.flatten(0, 1)).tanh()) * y.flatten(0, 1)

    return Net(body), (torch.randn(3, 7, 6), torch.randn(7, 3, 4))


@variant(runs(LINEAR))
def ops_along_a_dim_of_a_scalar():
    def body(net, h, x, label):
        return h * net.scalar.flip(0) + net.scalar.var(-1, False) + F.pad(net.scalar, ()) + net.scalar.repeat(1, WIDTH)

    return Between(body), inputs()


@variant(runs(LINEAR, 1), never("aten::addmm"))
def a_layer_that_lends_its_shape_to_code_outside():
    return Between(lambda net, h, x, label: (h.flip(1).tanh(), net.vector.expand_as(h).cumsum(0))), inputs()


def _masked_towers(net, x, ends):
    first, second = (F.linear(F.linear(x, a * net.mask).tanh(), b * net.mask) for a, b in net.towers)
    return ends(first, second)


MASKED = {
    "an unused tower": lambda a, b: a,
    "a detached tower": lambda a, b: a * b.detach(),
    "two results": lambda a, b: (a, b),
}


@variants(MASKED, runs(LINEAR), one_in=1)
def masks_of_weights_that_get_no_gradient(ends):
    model = Net(lambda net, x: _masked_towers(net, x, ends))
    model.mask = torch.nn.Buffer(torch.ones(6, 6).tril())
    model.towers = torch.nn.ModuleList(torch.nn.ParameterList([*torch.randn(2, 6, 6)]) for _ in range(2))
    return model, (torch.randn(7, 6),)


TWINS = {
    "on its own result": lambda net, x, y: net.first(x) + net.first(net.first(x).cumsum(0)[:, :1] * y),
    "without a gradient": lambda net, x, y: net.first(x).tanh() * net.first(y).detach(),
    "on an input that is written": lambda net, x, y: net.first(x).tanh() * net.first((y * 2).add_(x).add_(1)),
    "across the rows": lambda net, x, y: net.first(x).tanh() @ net.first(y).T,
}


@variants(TWINS, runs(LINEAR), one_in=2)
def a_layer_that_is_used_again(body):
    return Net(body), tuple(torch.randn(2, 7, 6))
