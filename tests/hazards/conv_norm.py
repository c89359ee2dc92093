"""Models that resemble convolution -> batch norm -> activation -> pool -> group norm."""

import torch
import torch.nn.functional as F
from casebook import case, entry, variant, variants
from expectations import finds, first_miss, misses, says, summaries
from scaffolds import ConvBlock, block_inputs, images, library_block, whole
from support import ALWAYS
from torch import nn


@torch.no_grad()
def trained(norm):
    """Move a normalisation layer's parameters and statistics away from their defaults."""
    if norm.weight is not None:
        norm.weight.uniform_(0.4, 1.0)
        norm.bias.uniform_(-0.4, 0.4)
    if getattr(norm, "running_mean", None) is not None:
        norm.running_mean.uniform_(-0.5, 0.5)
        norm.running_var.uniform_(0.5, 2.0)
    return norm


class Block(nn.Module):
    """The usual block, from 4 channels to 8; any stage can be swapped."""

    def __init__(self, conv=None, batch_norm=None, activation=None, pool=None, group_norm=None):
        super().__init__()
        self.conv = conv or nn.ConvTranspose2d(4, 8, 3, padding=1)
        self.batch_norm = trained(batch_norm or nn.BatchNorm2d(8))
        self.activation = activation or nn.Tanh()
        self.pool = pool or nn.MaxPool2d(2, 2)
        self.group_norm = trained(group_norm or nn.GroupNorm(4, 8))

    def forward(self, x):
        return self.group_norm(self.pool(self.activation(self.batch_norm(self.conv(x)))))


@case()
def negative_scale_before_max_pool():
    """Pooling before the batch norm picks the minimum in channels whose scale is negative."""
    model = Block()
    with torch.no_grad():
        model.batch_norm.weight[::2].neg_()
    return model, (torch.randn(4, 4, 8, 8),)


@case()
def zero_scale_before_max_pool():
    """A scale of zero ties every window, so its gradient comes from each window's first element."""
    model = Block()
    with torch.no_grad():
        model.batch_norm.weight[::4].zero_()
    return model, (torch.randn(4, 4, 8, 8),)


@case()
def activation_that_is_not_monotonic():
    """SiLU falls before it rises, so unlike tanh it cannot be moved past the max pool."""
    model = Block(activation=nn.SiLU())
    with torch.no_grad():
        model.batch_norm.bias.sub_(2.0)
    return model, (torch.randn(2, 4, 8, 8),)


@case()
def running_statistics_from_few_values():
    """The buffers take the unbiased variance at the given momentum; the output takes the biased."""
    model = Block(batch_norm=nn.BatchNorm2d(8, momentum=0.35), group_norm=nn.GroupNorm(1, 8))
    return model, (torch.randn(2, 4, 2, 4),)


@case()
def cumulative_average_of_statistics():
    """With momentum=None the update weight is one over a counter that grows on each call."""
    model = Block(batch_norm=nn.BatchNorm2d(8, momentum=None))
    model.batch_norm.num_batches_tracked.fill_(2)
    return model, (torch.randn(3, 4, 6, 6),)


@case()
def eval_mode_with_distinct_epsilons():
    """Eval mode reads the buffers and leaves them alone, and each norm has its own epsilon."""
    model = Block(batch_norm=nn.BatchNorm2d(8, eps=0.3), group_norm=nn.GroupNorm(4, 8, eps=0.02))
    return model.eval(), (torch.randn(3, 4, 6, 6),)


@case()
def eval_mode_without_running_statistics():
    """With no buffers to fold into the convolution, eval mode still uses the batch's statistics."""
    model = Block(batch_norm=nn.BatchNorm2d(8, track_running_stats=False))
    return model.eval(), (torch.randn(3, 4, 6, 6),)


@case(grad=False)
def large_mean_with_small_spread():
    """Variance as E[x^2] - E[x]^2 loses every digit; rounding at this offset also ties the max."""
    model = Block()
    with torch.no_grad():
        model.conv.bias.uniform_(800.0, 1200.0)
    return model, (torch.randn(4, 4, 8, 8),)


@case(grad=False)
def nan_at_each_position_of_a_pool_window():
    """A plain greater-than comparison keeps a NaN only when it comes first in the window."""
    x = torch.randn(5, 4, 6, 6)
    for sample, (row, column) in enumerate([(2, 2), (2, 3), (3, 2), (3, 3)]):
        x[sample, 0, row, column] = float("nan")
    return Block(conv=nn.ConvTranspose2d(4, 8, 1)).eval(), (x,)


@case()
def ceil_mode_on_odd_sizes():
    """The partial windows at the edges add a row and a column to the output."""
    return Block(pool=nn.MaxPool2d(2, 2, ceil_mode=True)), (torch.randn(3, 4, 7, 9),)


@case()
def channels_last_with_odd_sizes():
    """Memory is not in NCHW order, and the edge the pool drops still counts in the batch norm."""
    x = torch.randn(3, 4, 7, 5).contiguous(memory_format=torch.channels_last)
    return Block().to(memory_format=torch.channels_last), (x,)


@case()
def grouped_transposed_convolution():
    """Output channels lie on the weight's second axis, group by group, and one edge is padded."""
    conv = nn.ConvTranspose2d(8, 8, 3, stride=2, padding=1, output_padding=1, groups=2)
    return Block(conv=conv).eval(), (torch.randn(2, 8, 4, 5),)


class SharedConvolution(Block):
    def forward(self, x, other):
        return super().forward(x), self.conv(other)


@case()
def convolution_shared_with_a_plain_branch():
    """Folding the batch norm into the weights must not reach the convolution's other use."""
    return SharedConvolution().eval(), (torch.randn(2, 4, 6, 6), torch.randn(2, 4, 6, 6))


@case(grad=False)
def group_larger_than_shared_memory():
    """One pooled group takes 288 KiB; among so many windows some maxima are nearly tied."""
    model = Block(conv=nn.ConvTranspose2d(1, 8, 4, stride=2, padding=1), group_norm=nn.GroupNorm(1, 8))
    return model, (torch.randn(1, 1, 96, 96),)


def ends(body, calls, reason):
    """`calls` fuse with the convolution, or nothing fuses if it is None. `reason` is given for the rest."""
    fused = [f"conv2d → {calls},.*"] if calls else []
    return entry(body, expects=[summaries(*fused), misses(reason)])


def shared_convolution(m, x):
    y = m.conv(x)
    return m.bn(y), y


def written_in_between(m, x):
    y = m.bn(m.conv(x))
    y[:, 0] = 1
    return F.max_pool2d(y, 2)


def grad_mode_in_between(m, x):
    with torch.no_grad():
        y = m.conv(x)
    return m.bn(y)


def statistics_read_in_between(m, x):
    y = m.bn(m.conv(x))
    return F.group_norm(y, 2, m.bn.running_var * 2)


def bias_written_later(m, x):
    bias = 2 * m.bn.bias
    return F.group_norm(m.conv(x), 2, m.gn.weight, bias), bias[:2].zero_()


ENDS = {
    "shared convolution": ends(shared_convolution, None, "is also needed by the graph's output"),
    "written in between": ends(written_in_between, "batch_norm", "it needs `fill_`"),
    "grad mode": ends(grad_mode_in_between, None, "may change tensors or modes"),
    "statistics read": ends(statistics_read_in_between, "batch_norm", "cannot run until"),
    "written later": ends(bias_written_later, None, "that the backward pass would need"),
    "dilated": ends(lambda m, x: F.max_pool2d(m.bn(m.conv(x)), 2, dilation=2), "batch_norm", "dilation"),
    "uneven": ends(lambda m, x: F.adaptive_avg_pool2d(m.conv(x), 3), None, "windows overlap"),
    "divisor": ends(lambda m, x: F.avg_pool2d(m.conv(x), 2, divisor_override=3), None, "divisor"),
    "large window": ends(lambda m, x: F.max_pool2d(m.conv(x), 5), None, "more than 16 pixels"),
    "indices": ends(lambda m, x: F.max_pool2d(m.conv(x), 2, return_indices=True), None, "more than its first result"),
    "one plane": ends(lambda m, x: (m.bn(m.conv(x)) + x[:, :1]).relu(), "batch_norm", "reads a tensor"),
    "transposed": ends(lambda m, x: m.bn(m.conv(x[..., :8]).transpose(1, 2)), None, "comes between"),
    "unknown function": ends(lambda m, x: m.bn(m.conv(x).abs().add(1).i0()), None, "`i0`"),
    "detached": ends(lambda m, x: m.bn(m.conv(x).detach()), None, "no gradient"),
    "unbatched": ends(lambda m, x: F.max_pool2d(m.conv(x[0]), 2), None, "only batches of images"),
    "empty": ends(lambda m, x: F.max_pool2d(m.conv(x[:0]), 2), None, "empty"),
}


@variants(ENDS, exact=True)
def end_of_a_chain(body):
    return ConvBlock(body), images()


def skip_into_a_sliding_pool(m, x, y, t):
    skip = m.bn(m.conv(x))
    return skip, F.max_pool2d(skip, 3, 2, 1)


def skip_that_comes_back(m, x, y, t):
    skip = m.bn(m.conv(x))
    return F.max_pool2d(skip, 2) + skip[..., ::2, ::2]


def skip_written_before_the_pool(m, x, y, t):
    skip = m.bn(m.conv(x))
    skip[:, 0].zero_()
    return F.max_pool2d(skip, 2)


def residual_written_later(m, x, y, t):
    y = y * 2
    out = m.bn(m.conv(x)) + y
    y[:, 0] = 0
    return out, y


def pooled_without_a_gradient(m, x, y, t):
    skip = m.bn(m.conv(x))
    return skip, F.max_pool2d(skip, 2).sqrt().detach()


LOOK_ALIKES = {
    "one for each column": ends(lambda m, x, y, t: m.bn(m.conv(x[..., :8])) * m.prelu.weight, "batch_norm", "neither"),
    "two residuals": ends(lambda m, x, y, t: m.bn(m.conv(x)) * y + y.flip(0), "batch_norm → mul", "a second tensor"),
    "a mask": ends(lambda m, x, y, t: m.bn(m.conv(x)) * (y > 0), "batch_norm", "torch.bool"),
    "an embedding after the norm": ends(
        lambda m, x, y, t: m.gn(m.conv(x)) + t[..., None, None], "group_norm", "neither"
    ),
    "a pool after a residual": ends(
        lambda m, x, y, t: F.max_pool2d(m.bn(m.conv(x)) + y, 2), "batch_norm → add", "after a"
    ),
    "a skip into a sliding pool": ends(skip_into_a_sliding_pool, "batch_norm", "also used elsewhere"),
    "a skip that comes back": ends(skip_that_comes_back, "batch_norm → max_pool2d", "cannot run until"),
    "a skip written before the pool": ends(skip_written_before_the_pool, "batch_norm", "cannot run until"),
    "a pool without a gradient": ends(pooled_without_a_gradient, "batch_norm", "not what follows it"),
    "a residual written later": ends(residual_written_later, "batch_norm", "the backward pass would need"),
}


@variants(LOOK_ALIKES, exact=True, one_in=6)
def end_of_a_block(body):
    return library_block(body), block_inputs()


@variant(summaries("batch_norm → relu,.*"), first_miss("only a group norm"), exact=True)
def time_embedding_before_a_batch_norm():
    return library_block(lambda m, x, y, t: m.bn(m.conv(x) + t[..., None, None]).relu()), block_inputs()


@variant(first_miss("only batches of images"), exact=True)
def pool_in_2d_over_1d_images():
    return nn.Sequential(nn.Conv1d(4, 8, 3), nn.BatchNorm1d(8), nn.MaxPool2d(2)), images(3, 4, 12)


@variant(says("a second time"), grad=False, exact=True)
def running_statistic_that_is_also_the_bias():
    def body(m, x):
        x = F.conv2d(x, m.conv.weight, m.bn.running_var)
        return F.max_pool2d(m.bn(x).tanh(), 2)

    return ConvBlock(body), images()


def norm_used_three_times(m, x):
    return m.bn(x.repeat(1, 2, 1, 1)), whole(m, x), whole(m, 2 * x), m.bn.running_mean.clone()


def result_written_and_viewed(m, x):
    y = F.max_pool2d(m.bn(m.conv(x)), 2)
    y[:, 1] *= 2
    return y.view(len(y), -1), m.next(y)


def feeds_a_linear_layer_and_a_copy(m, x):
    y = m.bn(m.conv(x)).relu()
    return F.linear(y.clone(), m.conv.weight.view(-1)[:30].view(3, 10)).tanh()


def feeds_a_plain_convolution(m, x):
    y = m.next(F.max_pool2d(m.bn(m.conv(x)), 2))
    return y.view(len(y), -1)


@variants(
    {
        f"{body.__name__}, {remainder}": entry(body, options=ALWAYS | {"remainder": remainder})
        for body in (
            norm_used_three_times,
            result_written_and_viewed,
            feeds_a_linear_layer_and_a_copy,
            feeds_a_plain_convolution,
        )
        for remainder in ("eager", "inductor")
    },
    finds("conv_norm"),
    exact=True,
)
def in_a_larger_graph(body):
    return ConvBlock(body, next=nn.Conv2d(8, 6, 3)), images()
