"""The draws of a loop's turns become one call, and stay independent."""

import pytest
import torch
from loops import ROWS, TURNS, WIDTH, Looping
from support import ALWAYS, DEVICE, compiled, forward_ops, ops_run

NOISES = {
    "randn_like": torch.randn_like,
    "rand_like": torch.rand_like,
    "rsample": lambda h: torch.distributions.Normal(torch.zeros_like(h), 1.0, validate_args=False).rsample(),
}
DRAWS = ("aten::randn", "aten::rand")


def sampler(noise):
    def code(net, h, x):
        return torch.stack([h := 1e-9 * net.hidden(h).tanh() + noise(h) for _ in range(TURNS)])

    return Looping(code).to(DEVICE)


def inputs(rows=ROWS):
    return torch.randn(rows, WIDTH, device=DEVICE), torch.zeros((), device=DEVICE)


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_each_turn_has_noise_of_its_own_from_one_call(noise):
    model, given = sampler(noise), inputs(400)
    run = compiled(model)
    found, expected = run(*given).flatten(1), model(*given).flatten(1)
    assert sum(map(ops_run(lambda: run(*given)).count, DRAWS)) == 1
    assert (found.corrcoef() - torch.eye(TURNS, device=DEVICE)).abs().max() < 0.08
    torch.testing.assert_close(torch.std_mean(found, 1), torch.std_mean(expected, 1), rtol=0, atol=0.1)


def test_eagers_numbers_keep_their_calls():
    ops = forward_ops(sampler(torch.randn_like), inputs(), {**ALWAYS, "fallback_random": True})
    assert sum(map(ops.count, DRAWS)) == TURNS


def test_the_rows_may_change():
    run = compiled(sampler(torch.randn_like), dynamic=True)
    assert [run(*inputs(rows)).shape for rows in (19, 7)] == [(TURNS, rows, WIDTH) for rows in (19, 7)]
