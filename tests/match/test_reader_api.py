"""What a reader is told about a graph. The pattern here is the one in docs/patterns.md."""

import random

import pytest
import torch
from support import ALWAYS, DEVICE, compiled

import fusion_backend
from fusion_backend import registry
from fusion_backend.pattern import ReaderPattern, Reading, atoms


def softmaxes(root):
    softmax = root.element.softmax()
    if softmax and softmax.kind == "plain" and softmax.x.stored and set(atoms(root.axes)) == set(softmax.x.axes):
        groups = [axis for axis in atoms(root.axes) if axis not in atoms(softmax.over)], softmax.over
        yield Reading("a softmax", [softmax.x.view(*groups)], groups, lambda x: [x.softmax(1)])


@pytest.fixture
def run(monkeypatch):
    """Compares a function and its gradient with eager under a reader. Gives the report."""

    def run(function, read=softmaxes, shape=(4, 6, 12), **keywords):
        monkeypatch.setattr(registry, "patterns", lambda: [ReaderPattern("softmax", read)])
        x = torch.randn(shape, device=DEVICE, requires_grad=True)
        results = [call(x) for call in (compiled(function, **keywords), function)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))
        return fusion_backend.explain(function, x, fusion_options=ALWAYS)

    return run


def random_views(pick, x):
    """A few functions that reshape, permute and slice x in turn."""
    steps = []
    for _ in range(pick.randint(1, 4)):
        dim, order = pick.randrange(x.dim()), pick.sample(range(x.dim()), x.dim())
        size = x.shape[dim]
        part = pick.choice([n for n in range(1, size + 1) if size % n == 0])
        picked = (*[slice(None)] * dim, slice(pick.randrange(-size, size), None, pick.randint(1, 3)))
        choices = [
            lambda x, order=order: x.permute(order),
            lambda x, dim=dim, part=part: x.unflatten(dim, (part, -1)),
            lambda x, dim=dim: x.flatten(max(dim - 1, 0), dim),
            lambda x, picked=picked: x[picked],
        ]
        steps.append(pick.choice(choices))
        x = steps[-1](x)
    return steps, x


@pytest.mark.parametrize("seed", range(24))
def test_views_before_and_after_a_match_become_indices(run, seed):
    pick = random.Random(seed)
    before, y = random_views(pick, torch.empty(4, 6, 12))
    dim, (after, _) = pick.randrange(y.dim()), random_views(pick, y)

    def function(x):
        for step in (*before, lambda x: x.softmax(dim), *after):
            x = step(x)
        return x

    assert [match.summary for match in run(function).matches] == ["a softmax"]


def test_symbolic_sizes_pass_through_a_reshape(run):
    report = run(lambda x: x.flatten(0, 1).softmax(1).view(x.shape).transpose(0, 1).flatten(1), dynamic=True)
    assert len(report.matches) == 1


def test_a_string_is_a_near_miss(run):
    report = run(lambda x: x.softmax(0).flatten(), lambda root: ["it is a softmax"] * bool(root.element.softmax()))
    assert ([miss.reason for miss in report.misses], report.matches) == (["it is a softmax"], [])


def test_a_reading_has_to_cover_the_root(run):
    def partial(root):
        return [Reading("a part", [], [], lambda: [])] * bool(root.element.softmax())

    with pytest.raises(Exception, match="has to give whole tensors"):
        run(lambda x: x.softmax(0), partial)
