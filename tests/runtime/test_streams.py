"""The five models train in CUDA graphs, on a side stream and from several threads."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from reference_models import FAMILIES, loss_of, ran_fused, tiny
from support import compiled, ops_run

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", FAMILIES)]


@pytest.fixture
def setup(name, monkeypatch):
    """The model, a training step that gives the gradients, and a check of those against eager's."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.overrides.get_overridable_functions()  # its first call caches a table, which the alias below would spoil
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)  # threads and graphs draw in an order of their own
    model, inputs = tiny(name)
    inputs, eager = [x.cuda() for x in inputs], copy.deepcopy(model.cuda())
    expected = torch.autograd.grad(loss_of(eager(*inputs)), list(eager.parameters()))

    def step(run):
        return torch.autograd.grad(loss_of(run(*inputs)), list(model.parameters()))

    return model, step, lambda gradients: torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-5)


def test_under_reduce_overhead_no_graph_is_skipped(setup):
    model, step, check = setup
    options = {"fuse": "always", "triton.cudagraphs": True, "triton.cudagraph_or_error": True}
    run = compiled(model, options)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        check(step(run))
    assert not any(each.startswith("fusion::") for each in ops_run(lambda: step(run)))  # they are replayed


def test_on_a_side_stream_in_a_users_graph_and_from_threads(setup, name):
    model, step, check = setup
    run, stream, graph = compiled(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        check(step(run))
        assert ran_fused(ops_run(lambda: step(run)), name)
    with torch.cuda.graph(graph, stream=stream):
        gradients = step(run)
    for _ in range(2):
        for gradient in gradients:
            gradient.detach().fill_(torch.nan)
        graph.replay()
        check(gradients)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(step, [run] * 16):
            check(found)
