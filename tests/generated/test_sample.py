"""A few generated programs agree with eager. examine.py tries more, and shrinks those that fail."""

from dataclasses import replace

import pytest
import torch
from compare import attempt, trials
from generate import generate
from program import Line, Program
from shrink import describe, reproducer, shrink
from support import ALWAYS, DEVICE

from fusion_backend.pattern import replaces

# A change to the generator changes what a seed stands for.
SEEDS = {
    "direct": [4, 22, 48, 49, 59, 60],
    "inductor": [7, 40, 62, 69],
    "eager": [2, 5, 13, 16, 17, 24, 26, 30, 35, 53, 61, 63, 68],
}


@pytest.mark.parametrize(("path", "seed"), [(path, seed) for path, seeds in SEEDS.items() for seed in seeds])
def test_a_program_agrees_with_eager(path, seed):
    program = generate(seed, DEVICE)
    (trial,) = trials(program, [path], codegen=torch.cuda.is_available())
    assert trial.families or (path == "inductor" and program.memory_budget is not None)  # which is left to Inductor
    assert not [describe(x) for x in trial.differences], reproducer(program, trial)


def test_a_wrong_fusion_is_found_and_shrunk_to_a_script_that_fails(own_registry):
    replaces(lambda x: x.sin().cos(), {"x": "elements"}, family="wrong")(lambda x: x.sin().cos() * 1.001)
    lines = Line("h3 = self.fc2(x1)", "x1"), Line("h4 = h3.cumsum(0)", "h3"), Line("h5 = h4.sin().cos()", "h4")
    program = Program(DEVICE, {"fc2": "nn.Linear(8, 8)"}, {"x1": "torch.randn(4, 8).requires_grad_()"}, lines, ("h5",))
    program = replace(program, optimizer="SGD(model.parameters())")
    small, trial = shrink(program, attempt(program, ALWAYS), seconds=60)
    assert (small.lines, small.members, small.optimizer) == ((Line("h5 = x1.sin().cos()", "x1"),), {}, None)
    with pytest.raises(AssertionError, match="not close"):
        exec(reproducer(small, trial), {"__name__": "__main__"})
