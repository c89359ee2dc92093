"""Orders that a region must leave to PyTorch, and values at which its own could go wrong."""

import torch
from along_rows import WIDTH, Between, inputs
from casebook import variant, variants
from expectations import LINEAR, runs

inf, nan = torch.inf, torch.nan

LEFT = {
    "the gradient of a sort": lambda h: h.sort(1).values,
    "the gradient of topk": lambda h: h.topk(3).values,
    "the gradient of a median": lambda h: h.median(1, keepdim=True).values,
    "the places of topk": lambda h: h.gather(1, h.detach().topk(3).indices),
    "an argsort": lambda h: h.gather(1, h.argsort(1)),
    "a topk that is not sorted": lambda h: h * h.detach().topk(3, sorted=False).values.sum(1, keepdim=True),
    "a sort of the rows": lambda h: h.sort(dim=0, stable=True).values,
    "a long sort": lambda h: torch.cat([h, h.sin()], 1).sort(stable=True).values,
}


@variants(LEFT, runs(LINEAR), runs("aten::(sort|topk|median)"), one_in=2)
def left_to_pytorch(function):
    return Between(lambda net, h, x, label: function(h)), inputs(WIDTH)


SPECIAL_ROWS = torch.tensor(
    [
        [0, 0, 0, 0],
        [1, nan, 1, nan],
        [inf, nan, -inf, inf],
        [nan] * 4,
        [-inf, 2, -inf, 2],
        [0, -0.0, -1, 0],
        [3, 2, 1, 2],
    ]
)
ON_TIES = {
    "places": lambda h, x: h.gather(1, x.argsort(dim=1, stable=True)),
    "descending places": lambda h, x: h.gather(1, x.argsort(dim=1, descending=True, stable=True)),
    "a gradient": lambda h, x: (h - h.detach() + x).sort(stable=True).values.nan_to_num(5, 6, 7) * h,
    "values": lambda h, x: h[:, :3] * x.topk(3).values.nan_to_num(5, 6, 7),
    "a median": lambda h, x: h * x.median(1, keepdim=True).values.nan_to_num(5, 6, 7),
}


@variants(ON_TIES, runs(LINEAR, 1), runs("aten::(sort|topk|median)", 0), one_in=1)
def ties_infinities_and_nan(function):
    def body(net, h, x, label):
        return (function(h[:, :4], net.special),)

    model = Between(lambda net, h, x, label: (h,))
    model.body, model.special = body, torch.nn.Buffer(SPECIAL_ROWS.clone())
    return model, inputs(len(SPECIAL_ROWS))


@variant(runs(LINEAR))
def places_that_are_returned_too():
    def body(net, h, x, label):
        values, places = h.sort(stable=True)
        return values, places, h.sin().gather(1, places)

    return Between(body), inputs()
