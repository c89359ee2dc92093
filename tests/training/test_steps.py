"""`train_step` is the plain loop in every way that a user can see."""

import gc
import warnings
import weakref
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ops_run
from torch import nn, optim
from twins import ON_GPU, OPTIONS, Twins, adam, assert_close, batch, mlp, plain_step, squared_error

from fusion_backend import train_step
from fusion_backend.training.step import MAX_GRAPHS

Results = namedtuple("Results", "loss extras")


def step_of(model, loss=squared_error, optimizer=adam):
    return train_step(lambda *inputs: loss(model, *inputs), optimizer(model), options=OPTIONS)


def test_the_first_step_runs_fused_ops():
    step = step_of(mlp(8, 32, 4))
    assert {"fusion::linear_forward", "fusion::vae_forward"} & set(ops_run(lambda: step(*batch())))


@pytest.mark.gpu
def test_a_step_is_one_graph_with_one_copy_and_one_update():
    model, inputs = mlp(8, 32, 32, 4), batch()
    step = step_of(model)
    step(*inputs), step(*inputs)
    with torch.profiler.profile() as profile:
        step(*inputs)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert [names.count(x) for x in ("cudaGraphLaunch", "training_feed", "training_update")] == [1, 1, 1]
    assert len({p.grad.untyped_storage().data_ptr() for p in model.parameters()}) == 1


def test_results_are_detached_and_stay_valid():
    def loss(model, data, *, weight):
        y = model(data["x"])
        return Results(weight * F.mse_loss(y, data["y"][0]), {"y": y[:, ::2], "best": y.argmax(1), "name": "text"})

    twins, found = Twins(loss=lambda *x, **y: loss(*x, **y)), []
    for _ in range(4):
        x, y = batch()
        arguments = {"x": x, "y": [y]}, torch.rand((), device=DEVICE)
        found.append([side.step(arguments[0], weight=arguments[1]) for side in twins])
    for ours, eager in found:
        assert isinstance(ours, Results) and ours.extras.pop("name") == eager.extras.pop("name")
        assert not ours.loss.requires_grad and not ours.extras["y"].requires_grad
        assert_close(ours, eager)


@dataclass(frozen=True, slots=True)
class Pair:
    first: object
    second: object


class Prediction:
    def __init__(self, y):
        self.y = y


def test_objects_that_pytree_does_not_know_as_arguments_and_results(graphs):
    def loss(model, data):
        y = model(data.first)
        return F.mse_loss(y, data.second), Pair(y, [Prediction(y[:, ::2].sin()), "text"])

    twins = Twins(loss=loss)
    found = [[side.step(data)[1] for side in twins] for data in [Pair(*batch()) for _ in range(4)]]
    for ours, eager in found:
        tensors = [(x.first, x.second[0].y) for x in (ours, eager)]
        assert not any(y.requires_grad for y in tensors[0]) and ours.second[1] == "text"
        assert_close(*tensors)
    assert graphs() == ((1, 3) if ON_GPU else (0, 0))


def test_a_shape_among_the_results_stays_a_size():
    model = mlp(8, 16, 4)
    step = train_step(lambda x, y: (squared_error(model, x, y), {"shape": x.shape}), adam(model), options=OPTIONS)
    assert [type(step(*batch())[1]["shape"]) for _ in range(2)] == [torch.Size] * 2


def test_results_that_hold_nothing_of_the_step_are_not_copied():
    model, cycle = mlp(8, 32, 4), Prediction(None)
    cycle.y = [cycle, model, torch, DEVICE, object(), range(3), torch.float32, model[0].weight]
    step = train_step(lambda x, y: (squared_error(model, x, y), cycle), adam(model), options=OPTIONS)
    assert step(*batch())[1] is cycle


def test_a_parameter_that_only_another_result_depends_on_gets_no_gradient(graphs):
    def loss(model, x, y):
        model.last = model[1](x)
        return squared_error(model[0], x, y), model[1](x * 2).mean()

    twins = Twins(nn.ModuleList([mlp(8, 32, 4), mlp(8, 4)]), loss, lambda x: optim.AdamW(x.parameters(), 0.01))
    if ON_GPU:  # as under any torch.compile, the plain loop gives such a parameter zeros
        twins.run().assert_warned()
        assert_close(twins.ours.model.last, twins.eager.model.last)
        assert graphs() == (1, 2)
    else:
        assert_close(*(side.step(*inputs) for inputs in [batch()] for side in twins))


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last, self.scale = (
            nn.Linear(8, 16, False),
            nn.BatchNorm1d(16),
            nn.Linear(16, 4),
            1.0,
        )

    def forward(self, x):
        return self.scale * self.last(self.norm(self.first(x)).tanh())


def move_a_weight(model):
    model.last.weight.data = 2 * model.last.weight.data


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(nn.Module.eval, id="eval"),
        pytest.param(lambda model: setattr(model, "scale", 0.5), id="attribute"),
        pytest.param(lambda model: model.first.requires_grad_(False), id="frozen"),
        pytest.param(lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}), id="load"),
        pytest.param(lambda model: setattr(model.norm, "running_mean", torch.ones(16, device=DEVICE)), id="buffer"),
        pytest.param(lambda model: model.last.register_forward_hook(lambda _, x, y: y / 2), id="hook"),
        move_a_weight,
    ],
)
def test_it_notices_a_change_to_the_model(change, graphs):
    twins = Twins(Normed().to(DEVICE)).run()
    for side in twins:
        change(side.model)
    twins.run(4).assert_warned()
    assert graphs()[1] >= 5 * ON_GPU


def test_a_parameter_that_thaws_counts_its_own_steps():
    twins = Twins()
    for trains in (False, True, False, True):
        for side in twins:
            side.model[0].requires_grad_(trains)
        twins.run().assert_warned()


def test_a_shorter_last_batch_has_a_graph_of_its_own(graphs):
    twins = Twins()
    for rows in (64, 64, 23) * 3:
        twins(*batch(rows))
    assert graphs() == (2 * ON_GPU, 7 * ON_GPU)


def test_inputs_may_be_strided_unaligned_or_broadcast():
    twins = Twins()
    for start in (1, 2, 3, 0):
        data = torch.randn(70, 13, device=DEVICE)[start : start + 64]
        twins(data[:, 1:9], data[0, :4].expand(64, 4))
    twins.assert_warned()


def test_an_input_that_the_function_writes_to_is_written():
    twins = Twins(loss=lambda model, x, y: squared_error(model, x.mul_(2), y))
    for _ in range(3):
        x, y = batch()
        copies = [x.clone() for _ in twins]
        assert_close(*(side.step(each, y) for side, each in zip(twins, copies)))
        assert torch.equal(copies[0], 2 * x)


def test_a_state_that_is_assigned_anew_at_each_step(graphs):
    def loss(model, x, y):
        model.state = (prediction := model(x) + model.state).detach() / 2
        return F.mse_loss(prediction, y)

    (model := mlp(8, 32, 4)).state = torch.zeros(64, 4, device=DEVICE)
    Twins(model, loss).run(8).assert_warned()
    assert graphs() == (2 * ON_GPU, 6 * ON_GPU)


def test_an_input_gets_its_gradient():
    twins = Twins()
    for _ in range(3):
        x, y = batch()
        leaves = [x.clone().requires_grad_() for _ in twins]
        for side, leaf in zip(twins, leaves):
            side.step(leaf, y)
        assert_close(*(leaf.grad for leaf in leaves), 1e-6)


def test_an_actor_and_a_critic_share_a_program(graphs):
    def train(make_step):
        torch.manual_seed(0)
        actor, critic, found = mlp(8, 32, 4), mlp(12, 32, 1), []
        of_critic = make_step(lambda x, y: (critic(torch.cat([x, y], 1)) - 1).square().mean(), adam(critic))
        of_actor = make_step(lambda x: -critic(torch.cat([x, actor(x)], 1)).mean(), adam(actor))
        for i in range(6):
            x, y = batch()
            found += [of_critic(x, y), of_actor(x)]
            if i % 2:
                critic.zero_grad()
            found += [of_actor(x), *(p.grad.clone() for p in (*actor.parameters(), *critic.parameters()))]
        return found

    assert_close(train(lambda *x: train_step(*x, options=OPTIONS)), train(plain_step))
    assert graphs() == (2 * ON_GPU, 16 * ON_GPU)


def test_noise_is_new_at_each_step_and_follows_the_seed():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 4)).to(DEVICE)
    step = step_of(
        model, lambda m, x, y: (squared_error(m, x, y), torch.randn_like(y)), lambda m: optim.SGD(m.parameters(), 0)
    )
    inputs, runs = batch(), []
    for _ in range(2):
        torch.manual_seed(5)
        runs.append([step(*inputs) for _ in range(3)])
    assert_close(*runs, 0)
    assert all(len({float(results[i].sum()) for results in runs[0]}) == 3 for i in range(2))


def test_autocast_inside_the_function():
    def loss(model, x, y):
        with torch.autocast(DEVICE, torch.bfloat16):
            return squared_error(model, x, y)

    Twins(loss=loss, optimizer=lambda x: optim.SGD(x.parameters(), 0.5), tolerance=1e-2).run(6).assert_warned()


def test_an_older_autograd_graph_notices_the_step():
    step = step_of(model := mlp(8, 32, 4))
    for _ in range(2):
        stale = squared_error(model, *batch())
        step(*batch())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()


@pytest.mark.gpu
def test_it_runs_on_the_current_stream():
    twins = Twins()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            torch.cuda._sleep(10_000_000)
            twins(*batch())


@torch.library.custom_op("steps::scaled_on_the_host", mutates_args=())
def scaled_on_the_host(x: torch.Tensor) -> torch.Tensor:
    return x / float(x.abs().max())


scaled_on_the_host.register_fake(torch.empty_like)


def with_a_break(model, x, y):
    torch._dynamo.graph_break()
    return squared_error(model, x, y)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (with_a_break, "as one graph"),
        (lambda model, x, y: squared_error(model, x, y) * y.abs().max().item(), "a value from the GPU"),
        (lambda model, x, y: model(x)[y > 0].mean(), "a value from the GPU"),
        (lambda model, x, y: squared_error(model, x, y + 0 * torch.randn(4).to(DEVICE)), "draws on the CPU"),
        (lambda model, x, y: squared_error(model, x, scaled_on_the_host(y)), "its capture failed"),
    ],
    ids=["break", "item", "mask", "noise", "synchronisation"],
)
def test_what_cannot_be_captured_runs_as_the_plain_loop(loss, reason, graphs):
    Twins(loss=loss).run().assert_warned(reason)
    assert graphs()[1] == 0
    Twins().run().assert_warned()  # nothing is left in mid-capture


def test_a_gradient_hook_runs_for_as_long_as_it_is_registered(graphs):
    twins = Twins().run()
    handles = [side.model[0].weight.register_hook(lambda grad: grad.clamp(min=0)) for side in twins]
    twins.run()
    for handle in handles:
        handle.remove()
    twins.run().assert_warned("gradient hook")
    assert graphs()[1] >= 4 * ON_GPU


def test_an_input_from_another_autograd_graph():
    twins = Twins()
    for _ in range(2):
        x, y = batch()
        leaves = [x.clone().requires_grad_() for _ in twins]
        with warnings.catch_warnings(action="ignore"):
            for side, leaf in zip(twins, leaves):
                side.step(2 * leaf, y)
        assert_close(*(leaf.grad for leaf in leaves), 1e-6)


@pytest.mark.gpu
def test_graphs_and_their_memory_are_bounded(graphs):
    model, sizes = mlp(8, 4), []
    step = train_step(
        lambda x, y: squared_error(model, x, y), adam(model), options={"remainder": "eager", "fuse": "never"}
    )
    with pytest.warns(UserWarning, match=f"{MAX_GRAPHS} graphs already") as caught:
        for rows in range(200_000, 200_000 - 3 * MAX_GRAPHS, -1):
            step(*batch(rows))
            sizes.append(torch.cuda.memory_allocated())
    assert graphs()[0] == MAX_GRAPHS and len([x for x in caught if "fusion" in str(x.message)]) == 1
    assert sizes[-1] <= sizes[MAX_GRAPHS + 2] + (1 << 20)
    pools = {x["segment_pool_id"] for x in torch.cuda.memory_snapshot()}
    step(*batch(200_000))
    assert graphs()[1] == 1 and pools == {x["segment_pool_id"] for x in torch.cuda.memory_snapshot()}


def test_many_steps_in_one_process_are_all_captured(graphs):
    for _ in range(MAX_GRAPHS + 2 if ON_GPU else 1):
        Twins().run(2).assert_warned()
    assert graphs()[1] == (MAX_GRAPHS + 2) * ON_GPU


@pytest.mark.gpu
def test_a_step_that_is_dropped_lets_go_of_the_model():
    step = step_of(model := mlp(8, 32, 4))
    step(*batch()), step(*batch())
    weight = weakref.ref(model[0].weight)
    del step, model
    gc.collect()
    assert weight() is None


def test_a_mistake_in_one_call_does_not_cost_the_graph(graphs):
    twins = Twins()
    with pytest.raises(RuntimeError):
        twins.ours.step(batch()[1], batch()[1])
    twins.run().assert_warned()
    assert graphs() == (ON_GPU, 2 * ON_GPU)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss_function": None}, "must be callable"),
        ({"optimizer": optim.Adam}, "must be a torch.optim.Optimizer"),
        ({"max_grad_norm": -1}, "max_grad_norm"),
        ({"options": {"fuze": "always"}}, "the nearest is 'fuse'"),
        ({"options": {"triton.cudagraphs": True}}, "its own CUDA graphs"),
        ({"loss_function": lambda x: {"loss": x}}, "a tuple that starts with one"),
    ],
)
def test_a_bad_argument_is_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train_step(**{"loss_function": torch.sum, "optimizer": adam(mlp(8, 4)), **arguments})(batch()[0])
