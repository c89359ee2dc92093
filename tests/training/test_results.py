"""What a replay gives for results that share memory in unusual ways."""

import pytest
import torch
from support import DEVICE

from fusion_backend.training.results import Results

VIEWS = {
    "conjugates": lambda z: [z.conj(), z, z.conj()[1:]],
    "negated parts": lambda z: [z.conj().imag, z.imag],
}


@pytest.mark.parametrize("is_input", [pytest.param(False, marks=pytest.mark.gpu), True])
@pytest.mark.parametrize("views", VIEWS)
def test_views_keep_their_signs(views, is_input):
    z = torch.randn(5, dtype=torch.complex64, device=DEVICE)
    outputs, inputs = VIEWS[views](z), [z] * is_input
    for found, expected in zip(Results(outputs, inputs).after_replay(inputs), outputs, strict=True):
        assert torch.equal(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("is_input", [False, True])
def test_results_of_several_dtypes_share_memory_and_version(is_input):
    def views(h):
        return [h.view(torch.uint8)[5:-1], h[3:], h[2:6].view(torch.int64), h.view(torch.bool)[8:9]]

    h = torch.randn(7, device=DEVICE)
    h[2] = 0
    expected, inputs = views(h.clone()), [h] * is_input
    found = Results(views(h), inputs).after_replay(inputs)
    loss = (torch.ones(4, device=DEVICE, requires_grad=True) * found[1]).sum()
    for each in (found, expected):
        each[2].fill_(1)
    assert all(map(torch.equal, found, expected)) and found[3].item() and h[2].ne(0) == is_input
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_number_on_the_cpu_is_found_apart_from_its_neighbours():
    numbers, later = torch.tensor([1.0, 2.0]), torch.tensor([1.0, 9.0, 2.0])
    results = Results([numbers[0].view(1)], [numbers[0], numbers[1]])
    assert results.after_replay([later[0], later[2]])[0].tolist() == [1.0]
