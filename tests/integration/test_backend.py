"""The options of `torch.compile`, and the hand-over to Inductor."""

import pytest
import torch
from models import chain, planar
from support import ALWAYS, DEVICE, check_agrees, forward_ops, fused_calls
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        (ALWAYS, 1),
        ({"remainder": "eager"}, int(DEVICE == "cuda")),
        ({**ALWAYS, "fuse": "never"}, 0),
        ({**ALWAYS, "only": ["planar_flow"]}, 1),
        ({**ALWAYS, "only": []}, 0),
        ({**ALWAYS, "skip": ["planar_flow"]}, 0),
        ({**ALWAYS, "skip": ["vae"]}, 1),
    ],
    ids=str,
)
def test_options_decide_what_fuses(options, calls):
    assert fused_calls(forward_ops(*planar(), options)) == calls


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"fuse": True}}, "'fuse' must be one of"),
        ({"options": {"remaindre": "eager"}}, "unknown option 'remaindre'; the nearest is 'remainder'"),
        ({"options": {"triton.cudagraph": True}}, "the nearest is 'triton.cudagraphs'"),
        ({"options": {"skip": "vae"}}, "'skip' must be a list of families"),
        ({"options": {"only": ["planar"]}}, "unknown family 'planar'; the nearest is 'planar_flow'"),
        ({"mode": "fastest"}, "fastest"),
    ],
    ids=str,
)
def test_a_bad_option_is_named(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="fusion", **arguments)(torch.ones(2))


def generated_code(model, x, **arguments):
    torch.compiler.reset()
    with torch.no_grad():
        (code,) = run_and_get_code(torch.compile(model, **arguments), x)[1]
    return [line for line in code.splitlines() if not line.lstrip().startswith("#")]


@pytest.mark.parametrize("theirs", [{}, {"size_asserts": False}], ids=str)
def test_without_a_match_inductor_writes_the_code_that_it_writes_alone(theirs):
    model, x = nn.Sequential(nn.Softmax(1), nn.LayerNorm(8)).to(DEVICE), torch.randn(4, 8, device=DEVICE)
    ours = generated_code(model, x, backend="fusion", options={"fuse": "always", **theirs})
    assert ours == generated_code(model, x, options=theirs)
    assert any(line.lstrip().startswith("assert_size_stride") and "=" not in line for line in ours) == (not theirs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_compiles_the_rest(dynamic):
    model, inputs = planar()
    model = nn.Sequential(nn.Softplus(), model)
    check_agrees(model, inputs, options={"fuse": "always"}, dynamic=dynamic)
    names = forward_ops(model, inputs, {"fuse": "always"}, dynamic=dynamic)
    assert fused_calls(names) == 1 and "aten::softplus" not in names


@pytest.mark.parametrize(
    ("run", "options"),
    [(lambda z, steps: chain(z.exp(), steps), {}), (chain, {"size_asserts": False})],
    ids=["other ops", "an option"],
)
def test_inductor_keeps_a_graph_that_it_has_work_in(run, options):
    model, (z,) = planar(run=run)
    code = generated_code(model.to(DEVICE), z.to(DEVICE), backend="fusion", options={"fuse": "always", **options})
    assert any("torch.ops.fusion.planar_flow_forward" in line for line in code)


@pytest.mark.gpu
@pytest.mark.parametrize("arguments", [{"mode": "reduce-overhead"}, {"options": {"triton.cudagraphs": True}}], ids=str)
def test_training_replays_from_cuda_graphs(arguments):
    model, (z,) = planar()
    model, skips = model.cuda(), counters["inductor"]["cudagraph_skips"]
    fast = torch.compile(model, backend="fusion", **arguments)

    def gradients(run, z):
        moved, log_det = run(z)
        return [x.clone() for x in torch.autograd.grad(moved.square().sum() + log_det.sum(), list(model.parameters()))]

    for _ in range(4):
        z = torch.randn_like(z, device="cuda")
        torch.testing.assert_close(gradients(fast, z), gradients(model, z), rtol=1e-4, atol=1e-4)
    with torch.profiler.profile(acc_events=True) as profile:
        gradients(fast, z)
        torch.cuda.synchronize()
    names = {event.name for event in profile.events()}
    assert {"planar_flow_forward", "planar_flow_backward"} <= names and "fusion::planar_flow_forward" not in names
    assert counters["inductor"]["cudagraph_skips"] == skips


class TwoViews(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.layer, self.hidden = nn.Linear(16, 16), hidden

    def forward(self, x):
        h = self.hidden(self.layer, x)
        return h.view(3, 4, 32), h.view(3, 2, 64)


@pytest.mark.parametrize(
    "hidden",
    [lambda f, x: checkpoint(f, x, use_reentrant=False), lambda f, x: f(x).transpose(0, 1).reshape(4, 6, 16)],
    ids=["checkpoint", "reshape"],
)
@pytest.mark.parametrize("fuse", ["always", "never"])
def test_outputs_that_share_memory_survive_a_second_compilation(hidden, fuse):
    """The second would come from AOTAutograd's cache."""
    for _ in range(2):
        check_agrees(TwoViews(hidden), (torch.randn(3, 8, 16),), options={"fuse": fuse})
