"""The ops for pairwise products, against float64. Without a GPU, their kernels are only compiled."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, launches_on, needs_cuda_build
from test_build import GPUS, check_compiles

from fusion_backend.rows.pairs.interaction import Interaction, Piece

# Relative to the largest value. Split products are near 1e-6, and the others round their factors and their results.
TOLERANCES = {"float32": 3e-6, "tf32": 2e-3, "float16": 2e-3, "bfloat16": 1.6e-2}
HEIGHT = 13


class Case:
    """A dense vector, a lookup that wraps around, and the other vectors from a table with a padding row."""

    def __init__(self, samples, vectors, size, pairs="tril", precision="float32", dtype=torch.float32, device=DEVICE):
        with torch.device(device):
            self.sources = [torch.randn(*rows, size, dtype=dtype) for rows in ((samples, 1), (HEIGHT + 2,), (HEIGHT,))]
            self.indices = [torch.randint(-HEIGHT, HEIGHT, (samples, 1)), torch.randint(HEIGHT, (samples, vectors - 2))]
        self.pairs = {
            "tril": torch.tril_indices(vectors, vectors, -1),
            "repeated": torch.randint(-vectors, vectors, (3 * vectors**2 // 4, 2)).T,
            "listed": torch.randint(vectors, (2, 70)),
            "none": torch.zeros(2, 0, dtype=torch.int64),
            "all": torch.cartesian_prod(*[torch.arange(vectors)] * 2).T,
        }[pairs]
        listed = tuple((self.pairs[0] * vectors + self.pairs[1]).tolist()) if pairs in ("listed", "none") else None
        self.picks = list(self.pairs.to(device)) if pairs in ("tril", "repeated") else []
        self.interaction = Interaction(precision, (Piece(0), Piece(1, True, True), Piece(2, True, padding=3)), listed)

    def fused(self):
        sources = [x.requires_grad_() for x in self.sources]
        return [torch.ops.fusion.linear_pairs(sources, self.indices, self.picks, str(self.interaction))]

    def exact(self, dense, wrapping, padded):
        x = torch.cat([dense, wrapping[self.indices[0]], F.embedding(self.indices[1], padded, 3)], 1)
        return x if self.interaction.only_joins else (x @ x.mT)[:, *self.pairs]

    def check(self, grad=None):
        (found,), wide = self.fused(), [x.detach().double().requires_grad_() for x in self.sources]
        expected, grad = self.exact(*wide), torch.randn_like(found) if grad is None else grad
        with torch.no_grad():
            torch.testing.assert_close(self.fused()[0], found, rtol=0, atol=0, equal_nan=True)
        ours, theirs = (
            torch.autograd.grad(found, self.sources, grad),
            torch.autograd.grad(expected, wide, grad.double()),
        )
        for x, y in zip((found, *ours), (expected, *theirs)):
            largest = max(y.nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)
            allowed = TOLERANCES[self.interaction.precision] * largest
            torch.testing.assert_close(x.double(), y, rtol=0, atol=allowed, equal_nan=True)


CASES = {
    "dlrm": (37, 27, 16),
    "tiny": (1, 3, 1),
    "odd": (5, 17, 19, "repeated"),
    "three fragments": (6, 33, 50, "listed", "tf32"),
    "largest": (5, 64, 128, "all"),
    "many repeats": (3, 63, 6, "repeated"),
    "only joined": (5, 39, 10, "none"),
    "autocast": (7, 27, 36, "tril", "bfloat16"),
    "float16": (7, 16, 7, "listed", "float16", torch.float16),
    "bfloat16": (7, 40, 64, "tril", "bfloat16", torch.bfloat16),
    "float32 of float16": (7, 9, 10, "all", "tf32", torch.float16),
}


@pytest.mark.parametrize("case", CASES)
def test_products_and_gradients(case):
    Case(*CASES[case]).check()


@pytest.mark.parametrize("samples", [0, 20_001 if DEVICE == "cuda" else 131])
def test_a_warp_takes_any_number_of_samples(samples):
    case = Case(samples, 5, 4, "repeated")
    case.sources[1:] = [torch.randn(HEIGHT + samples, 4, device=DEVICE) for _ in range(2)]
    case.indices = [torch.randint_like(x, HEIGHT + samples) for x in case.indices]  # so that sums stay short
    case.check()


@pytest.mark.parametrize("shift", [1, 2, 4])
def test_tensors_of_any_alignment_and_strides(shift):
    case = Case(9, 18, 12)
    case.sources = [F.pad(x, (shift, 4))[..., shift:-4] for x in case.sources]
    case.indices = [(x.int() if shift == 2 else x).T.contiguous().T for x in case.indices]
    case.check(torch.randn(case.pairs.shape[1], 9, device=DEVICE).T)
    case.check(torch.ones((), device=DEVICE).expand(9, case.pairs.shape[1]))


@pytest.mark.parametrize("turned", [False, True])
def test_a_plain_tensor(turned):
    x = torch.randn(1 + 6 * 20 * 20, device=DEVICE)[1:].view(6, 20, 20)
    x = (x.mT if turned else x).requires_grad_()
    results = (
        torch.ops.fusion.linear_pairs([x], [], [], str(Interaction("float32", (Piece(0),)))),
        (x @ x.mT).flatten(1),
    )
    grads = [torch.autograd.grad(y, x, results[1].detach().cos()) for y in results]
    torch.testing.assert_close(*zip(results, grads), rtol=1e-5, atol=1e-4)


def test_infinity_and_nan_are_where_eager_has_them():
    case = Case(5, 19, 5)
    case.sources[0][1, 0, 2], case.sources[0][2, 0, 0], case.sources[0][3, 0, 4] = torch.inf, torch.nan, -torch.inf
    case.check()


def test_repeated_pairs_are_added_in_a_fixed_order():
    x, picks = torch.randn(50, 6, 8, device=DEVICE), list(torch.randint(3, (2, 500), device=DEVICE))
    arguments = x, picks, str(Interaction("float32", (Piece(0),))), torch.randn(50, 500, device=DEVICE), "float32"
    assert torch.equal(*(torch.ops.fusion.linear_pairs_backward(*arguments) for _ in range(2)))


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda case: case.indices.pop(), "needs an index"),
        (lambda case: case.indices.append(case.indices.pop()[1:]), "number of samples"),
        (lambda case: case.indices.append(case.indices.pop().repeat(1, 30)), "1 to 64 vectors"),
        (lambda case: case.sources.append(case.sources.pop()[:, 1:]), "dtype or size"),
        (lambda case: case.picks.append(case.picks.pop()[1:]), "of one length"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(change, problem):
    change(case := Case(4, 5, 8))
    with pytest.raises(ValueError, match=problem), torch.no_grad():
        case.fused()


@needs_cuda_build
@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", ["dlrm", "odd", "three fragments", "largest", "bfloat16"])
@pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: f"sm_{gpu.architecture}")
def test_kernels_compile_and_fit_the_device(gpu, case):
    forward, backward, *sums = launches_on(gpu, Case(*CASES[case], device="meta").fused)
    assert all(launch.kernel.name == "linear_table_sum" for launch in sums)
    check_compiles(gpu, forward)
    check_compiles(gpu, backward)
