"""More ways to write the chain, what ends it, and how it sits in a larger graph."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from fusion_patterns.conv_norm import pattern
from support import ALWAYS, DEVICE, check_agrees, compiled, forward_ops, ops_run, report_on
from torch import nn

pytestmark = pytest.mark.sampled(4)

REPLACED = ("batch_norm", "group_norm", "instance_norm", "pool2d", "tanh", "relu", "silu")


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Block(nn.Module):
    """`body(self, *inputs)` is the forward pass."""

    def __init__(self, body, **layers):
        super().__init__()
        self.body = body
        usual = {"conv": nn.Conv2d(4, 8, 3, padding=1), "bn": nn.BatchNorm2d(8), "gn": nn.GroupNorm(2, 8)}
        for name, layer in (usual | layers).items():
            setattr(self, name, layer)
        for parameter in self.parameters():
            if parameter.dim() == 1:
                nn.init.normal_(parameter)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def images(*shape):
    return (torch.randn(shape or (3, 4, 8, 10)),)


def whole(m, x):
    return m.gn(F.max_pool2d(m.bn(m.conv(x)).tanh(), 2))


def check_fuses_whole(model, inputs, matches=1, **keywords):
    report = report_on(model, inputs)
    assert [match.family for match in report.matches] == ["conv_norm"] * matches and not report.misses, report
    names = forward_ops(model, inputs, dynamic=keywords.get("dynamic"))
    assert any(name.startswith("fusion::conv_norm") for name in names)
    assert not [name for name in names if any(part in name for part in REPLACED)]
    check_agrees(model, inputs, **keywords)


def functional(m, x):
    x = torch.convolution(x, m.conv.weight, m.conv.bias, [1], [1], [1], False, [0], 1)
    x = F.batch_norm(x, m.bn.running_mean, m.bn.running_var, m.bn.weight, None, training=True, momentum=0.3)
    return F.group_norm(torch.max_pool2d(F.tanh(x), [2]), 4, m.gn.weight)


def with_unused_indices(m, x):
    pooled, _ = F.max_pool2d(m.bn(m.conv(x)).relu_(), 2, return_indices=True)
    return pooled


def with_its_own_bias(m, x):
    return m.bn(F.conv2d(x, m.conv.weight) + m.conv.bias.view(1, -1, 1, 1)).relu()


def shape_of_an_inner_value(m, x):
    y = m.bn(m.conv(x))
    return F.max_pool2d(y, 2), torch.ones_like(y)


def swish(x):
    return x * torch.sigmoid(x)


BODIES = {
    "vgg": lambda m, x: F.max_pool2d(F.relu(m.bn(m.conv(x)), inplace=True), 2),
    "dcgan": lambda m, x: F.leaky_relu(m.bn(m.conv(x)), 0.2),
    "diffusion": lambda m, x: swish(m.gn(m.conv(x))),
    "lenet": lambda m, x: F.max_pool2d(m.conv(x), 2).relu(),
    "activation before the norm": lambda m, x: F.avg_pool2d(m.bn(m.conv(x).relu()), 2),
    "norm after the pool": lambda m, x: m.bn(F.max_pool2d(F.elu(m.conv(x)), (2, 1))),
    "group norm before the pool": lambda m, x: F.max_pool2d(m.gn(m.conv(x)).relu(), 3, ceil_mode=True),
    "two group norms": lambda m, x: F.group_norm(m.gn(m.conv(x)).tanh(), 1),
    "two pools": lambda m, x: F.avg_pool2d(F.max_pool2d(m.bn(m.conv(x)), 2), 2, ceil_mode=True),
    "instance norm": lambda m, x: F.instance_norm(m.conv(x), weight=m.gn.weight).relu(),
    "tanh from a sigmoid": lambda m, x: m.gn(F.max_pool2d(2 * torch.sigmoid(2 * m.bn(m.conv(x))) - 1, 2)),
    "a falling activation": lambda m, x: F.max_pool2d(-1.5 * m.bn(m.conv(x)).tanh(), 2),
    "a mask": lambda m, x: F.max_pool2d(torch.where((y := m.bn(m.conv(x))) > 0, y, torch.zeros_like(y)), 2),
    "copies": lambda m, x: m.gn(F.max_pool2d(m.bn(m.conv(x).clone()).contiguous().tanh().to(x.dtype), 2)),
    "adaptive": lambda m, x: F.adaptive_avg_pool2d(F.adaptive_max_pool2d(m.bn(m.conv(x)), (4, 5)), (4, 1)),
    "native": lambda m, x: torch.native_batch_norm(m.conv(x), m.bn.weight, m.bn.bias, None, None, True, 0.1, 1e-5)[0],
    "functional": functional,
    "unused indices": with_unused_indices,
    "its own bias": with_its_own_bias,
    "shape of an inner value": shape_of_an_inner_value,
}


@pytest.mark.parametrize("name", BODIES)
def test_variants_fuse(name):
    check_fuses_whole(Block(BODIES[name]), images())


LAYERS = {
    "no bias, no affine": {
        "conv": nn.Conv2d(4, 8, 1, bias=False),
        "bn": nn.BatchNorm2d(8, affine=False),
        "gn": nn.GroupNorm(2, 8, affine=False),
    },
    "depthwise, reflected": {"conv": nn.Conv2d(4, 8, 3, padding=2, dilation=2, groups=4, padding_mode="reflect")},
    "transposed with stride 1": {"conv": nn.ConvTranspose2d(4, 8, (3, 4), padding=(1, 1))},
    "transposed and cropped": {"conv": nn.ConvTranspose2d(4, 8, 2, padding=2)},
    "synchronised": {"bn": nn.SyncBatchNorm(8)},
    "frozen": {"conv": nn.Conv2d(4, 8, 3).requires_grad_(False), "bn": nn.BatchNorm2d(8).requires_grad_(False).eval()},
}


@pytest.mark.parametrize("name", LAYERS)
def test_other_layers_fuse(name):
    check_fuses_whole(Block(whole, **LAYERS[name]), images())


@pytest.mark.parametrize("shape", [(1, 4, 2, 2), (2, 4, 3, 2), (2, 4, 2, 9)], ids=str)
def test_sizes_of_one(shape):
    check_fuses_whole(Block(whole), images(*shape))


def test_dynamic_sizes_fuse_and_compile_once():
    check_fuses_whole(Block(whole), images(5, 4, 9, 12), dynamic=True, batches=(5, 3))
    model = Block(whole).to(DEVICE).eval()
    run = compiled(model, dynamic=True)
    run(torch.randn(3, 4, 10, 12, device=DEVICE))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = torch.randn(7, 4, 16, 6, device=DEVICE)
        torch.testing.assert_close(run(x), model(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_models_fuse(dtype):
    check_fuses_whole(Block(BODIES["diffusion"]).to(dtype), (images()[0].to(dtype),))
    check_fuses_whole(Block(BODIES["dcgan"]).to(dtype), (images()[0].to(dtype),))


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


ENDS = {  # with the summary's start, if a part still fuses, and the reason
    "shared convolution": (shared_convolution, None, "is also needed by the graph's output"),
    "written in between": (written_in_between, "conv2d → batch_norm,", "may change tensors"),
    "grad mode": (grad_mode_in_between, None, "may change tensors or modes"),
    "statistics read": (statistics_read_in_between, "conv2d → batch_norm,", "cannot run until"),
    "written later": (bias_written_later, None, "that the backward pass would need"),
    "dilated": (lambda m, x: F.max_pool2d(m.bn(m.conv(x)), 2, dilation=2), "conv2d → batch_norm,", "dilation"),
    "uneven": (lambda m, x: F.adaptive_avg_pool2d(m.conv(x), 3), None, "windows overlap"),
    "divisor": (lambda m, x: F.avg_pool2d(m.conv(x), 2, divisor_override=3), None, "divisor"),
    "large window": (lambda m, x: F.max_pool2d(m.conv(x), 5), None, "more than 16 pixels"),
    "indices": (lambda m, x: F.max_pool2d(m.conv(x), 2, return_indices=True), None, "more than its first result"),
    "one plane": (lambda m, x: (m.bn(m.conv(x)) + x[:, :1]).relu(), "conv2d → batch_norm,", "reads a tensor"),
    "transposed": (lambda m, x: m.bn(m.conv(x[..., :8]).transpose(1, 2)), None, "comes between"),
    "unknown function": (lambda m, x: m.bn(m.conv(x).abs().add(1).lgamma()), None, "`lgamma`"),
    "detached": (lambda m, x: m.bn(m.conv(x).detach()), None, "no gradient"),
    "unbatched": (lambda m, x: F.max_pool2d(m.conv(x[0]), 2), None, "only batches of images"),
    "empty": (lambda m, x: F.max_pool2d(m.conv(x[:0]), 2), None, "empty"),
}


@pytest.mark.parametrize("name", ENDS)
def test_what_ends_a_chain_is_named(name):
    body, start, reason = ENDS[name]
    report = report_on(Block(body), images())
    assert [match.summary.startswith(start) for match in report.matches] == [True] * bool(start), report
    assert [reason in miss.reason for miss in report.misses] == [True], report
    check_agrees(Block(body), images())


def test_float64_is_refused():
    model, inputs = Block(whole).double(), (images()[0].double(),)
    report = report_on(model, inputs)
    assert not report.matches and "float64" in report.misses[0].reason


def test_a_convolution_with_only_an_activation_is_no_near_miss():
    report = report_on(Block(lambda m, x: m.conv(x).relu()), images())
    assert not report.matches and not report.misses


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


@pytest.mark.parametrize("remainder", ["eager", "inductor"])
@pytest.mark.parametrize(
    "body",
    [
        norm_used_three_times,
        result_written_and_viewed,
        feeds_a_linear_layer_and_a_copy,
        feeds_a_plain_convolution,
    ],
)
def test_in_a_larger_graph(body, remainder):
    model = Block(body, next=nn.Conv2d(8, 6, 3))
    assert "conv_norm" in {match.family for match in report_on(model, images()).matches}
    check_agrees(model, images(), options=ALWAYS | {"remainder": remainder})


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_the_next_convolution_keeps_its_strides_with_dynamic_sizes(layout):
    def body(m, x):
        return m.next(F.max_pool2d(m.bn(m.conv(x)), 2))

    model, x = Block(body, next=nn.Conv2d(8, 6, 3)).to(DEVICE, memory_format=layout), images()[0].to(DEVICE)
    assert "fusion::conv_norm_forward" in forward_ops(model, (x,), dynamic=True)
    assert compiled(model, dynamic=True)(x).stride() == model(x).stride()


def test_blocks_hand_on_their_images_without_a_copy():
    def copies(blocks):
        layers = [layer for _ in range(blocks) for layer in (nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())]
        with torch.no_grad():
            names = forward_ops(nn.Sequential(*layers).eval(), images())
        assert names.count("fusion::conv_norm_forward") == blocks
        return names.count("aten::clone")

    assert copies(3) == copies(1)


@pytest.mark.parametrize("follower", [nn.Identity(), nn.BatchNorm2d(6)], ids=["plain", "fused"])
def test_under_autocast_the_next_convolution_gets_its_dtype(follower):
    def body(m, x):
        with torch.autocast(DEVICE, torch.bfloat16):
            return m.follower(m.next(F.silu(m.gn(m.conv(x)).float())))

    model = Block(body, next=nn.Conv2d(8, 6, 1), follower=follower).to(DEVICE)
    with mock.patch.object(pattern, "to_text", wraps=pattern.to_text) as spy:
        forward_ops(model, images())
    assert spy.call_args_list[0].args[0][-1].dtype == torch.bfloat16
    with torch.autocast(DEVICE, torch.bfloat16):
        x = images()[0].to(DEVICE)
        torch.testing.assert_close(compiled(model)(x), model(x), atol=0.1, rtol=0.05)


def test_hooks_may_change_the_layout_of_saved_tensors():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        check_agrees(Block(whole), images())


def test_without_cudnn():
    with torch.backends.cudnn.flags(enabled=False):
        check_fuses_whole(Block(whole), images())


def test_the_backward_pass_can_run_twice():
    model, x = Block(whole).to(DEVICE), images()[0].to(DEVICE).requires_grad_()
    loss, grads = compiled(model)(x).square().sum(), []
    names = ops_run(lambda: grads.extend(torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2)))
    assert names.count("fusion::conv_norm_backward") == 4
    torch.testing.assert_close(*grads)


def test_a_running_statistic_that_is_also_the_bias():
    def body(m, x):
        x = F.conv2d(x, m.conv.weight, m.bn.running_var)
        return F.max_pool2d(m.bn(x).tanh(), 2)

    check_agrees(Block(body), images(), grad=False)
    assert any("a second time" in miss.reason for miss in report_on(Block(body), images()).misses)
