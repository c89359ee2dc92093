"""Training programs as users write them, under `train_step` and in the plain eager loop.

`compare(program, n)` expects no warning and at least n replays. `FALLBACK` expects one warning, and `EITHER` only the
right numbers.
"""

import copy
import gc
import io
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import DEVICE
from torch import nn, optim
from twins import assert_close, batch, mlp, plain_step, squared_error

from fusion_backend import train_step

FALLBACK, EITHER = "fallback", "either"

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("eagers_noise_and_precision")]


@pytest.fixture
def compare(graphs):
    def run(program, replays, tolerance=5e-4):
        torch.manual_seed(0)
        expected = program(plain_step)
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            actual = program(train_step)
        said = [str(x.message) for x in caught if "fusion-backend" in str(x.message)]
        assert_close(actual, expected, tolerance)
        if replays == FALLBACK:
            assert len(said) == 1 and not graphs()[1], said
        elif replays != EITHER:
            assert not said and graphs()[1] >= replays, said

    return run


def adam(*models, **settings):
    """With an eps that keeps rounding errors small."""
    return optim.Adam([p for x in models for p in x.parameters()], 1e-2, eps=1e-4, **settings)


def seen(*models):
    grads = [None if p.grad is None else p.grad.clone() for x in models for p in x.parameters()]
    return copy.deepcopy([dict(x.state_dict()) for x in models]), grads


def loop(loss=squared_error, build=lambda: mlp(8, 32, 4), steps=5, between=None, data=batch, optimizer=adam):
    def program(make):
        model, found = build().to(DEVICE), []
        step = make(lambda *x: loss(model, *x), optimizer(model))
        for i in range(steps):
            found += [step(*data()), seen(model)]
            if between:
                between(model, i)
        return found

    return program


def with_buffer():
    (model := mlp(8, 32, 4)).register_buffer("average", torch.zeros(4, device=DEVICE))
    return model


def two():
    return nn.ModuleList([mlp(8, 32, 4), mlp(8, 32, 4)])


def polyak(target, source):
    with torch.no_grad():
        for x, y in zip(target.parameters(), source.parameters()):
            x.lerp_(y, 0.3)


def test_a_solver_that_synchronises_inside_its_library(compare):
    def loss(model, x, y):
        noisy = y + 0 * torch.rand_like(y)
        return squared_error(model, x, noisy) + 0.1 * torch.linalg.svdvals(model[0].weight)[0]

    inputs = batch()
    compare(loop(loss, data=lambda: inputs), EITHER)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()


def test_a_buffer_whose_data_is_assigned_in_the_function(compare):
    def loss(model, x, y):
        model.average.data = 0.5 * model.average + 0.5 * y.mean(0)
        return squared_error(model, x, y - model.average)

    compare(loop(loss, with_buffer), EITHER)


def test_a_parameter_of_the_optimizer_that_is_read_without_a_gradient(compare):
    def loss(model, x, y):
        with torch.no_grad():
            baseline = model[1](x)
        return squared_error(model[0], x, y - baseline)

    compare(loop(loss, two, steps=12), 11)


def test_a_result_on_the_cpu(compare):
    compare(loop(lambda m, x, y: (squared_error(m, x, y), torch.tensor(0.0))), EITHER)


def test_polyak_by_assigning_data(compare):
    def build():
        (model := two())[1].requires_grad_(False)
        return model

    def between(model, _):
        for x, y in zip(model[1].parameters(), model[0].parameters()):
            x.data = 0.7 * x.data + 0.3 * y.data

    compare(loop(lambda m, x, y: squared_error(m[0], x, y + m[1](x)), build, 12, between), 9)


def test_the_data_of_a_grad_is_assigned_between_steps(compare):
    def between(model, _):
        model[0].weight.grad.data = torch.zeros_like(model[0].weight)

    compare(loop(between=between), EITHER)


def conv_net():
    layers = nn.Conv2d(8, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4))


def images():
    return torch.randn(16, 8, 8, 8, device=DEVICE), batch(16)[1]


def sgd(model):
    return optim.SGD(model.parameters(), 0.05, momentum=0.9)


def test_batch_norm_after_a_trip_to_the_cpu_for_a_checkpoint(compare):
    def between(model, i):
        if i == 2:
            torch.save(model.cpu().state_dict(), io.BytesIO())
            model.to(DEVICE)

    compare(loop(build=conv_net, steps=7, between=between, data=images, optimizer=sgd), 5, 2e-3)


def test_a_gradient_penalty_on_an_input_that_needs_a_gradient(compare):
    def loss(model, x, y):
        (slope,) = torch.autograd.grad((out := model(x)).sum(), x, create_graph=True)
        return F.mse_loss(out, y) + (slope.norm(dim=1) - 1).square().mean()

    compare(loop(loss, data=lambda: (batch()[0].requires_grad_(), batch()[1])), EITHER)


def test_a_constant_that_is_made_on_the_cpu(compare):
    compare(loop(lambda m, x, y: squared_error(m, x, y * torch.tensor([1.0, 2.0, 3.0, 4.0]).to(DEVICE))), 4)


def test_a_non_blocking_copy_of_a_table_made_on_the_cpu(compare):
    def loss(model, x, y):
        return squared_error(model, x, y * torch.linspace(1, 2, 4).cumsum(0).to(DEVICE, non_blocking=True))

    def between(*_):
        return [torch.full((4,), 99.0, pin_memory=pin) for pin in (False, True) for _ in range(50)]

    compare(loop(loss, between=between), EITHER)


def test_ppo_with_minibatches_and_an_annealed_rate(compare):
    def program(make):
        actor, critic, found = mlp(8, 32, 4), mlp(8, 32, 1), []

        def loss(data, rows):
            x, action, old, advantage = (data[key][rows] for key in ("x", "action", "old", "advantage"))
            policy = torch.distributions.Categorical(logits=actor(x), validate_args=False)
            ratio, advantage = (policy.log_prob(action) - old).exp(), (advantage - advantage.mean()) / advantage.std()
            gain = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean()
            total = F.mse_loss(critic(x)[:, 0], advantage) - gain - 0.01 * policy.entropy().mean()
            return total, {"ratio": ratio.mean(), "far": ratio > 10}

        step = make(loss, optimizer := adam(actor, critic), 0.5)
        for i in range(3):
            optimizer.param_groups[0]["lr"] = 3e-3 * (1 - i / 3)
            x, action = batch(128)[0], torch.randint(4, (128,), device=DEVICE)
            with torch.no_grad():
                old = actor(x).log_softmax(1).gather(1, action[:, None])[:, 0]
            data = {"x": x, "action": action, "old": old, "advantage": torch.randn(128, device=DEVICE)}
            found += [step(data, rows) for rows in torch.randperm(128, device=DEVICE).split(64)]
        return found, seen(actor, critic)

    compare(program, 5)


def test_sac_with_a_target_alpha_and_three_optimizers(compare):
    def program(make):
        actor, critic, found = mlp(8, 32, 4), mlp(12, 32, 1), []
        target, log_alpha = copy.deepcopy(critic), torch.zeros(1, device=DEVICE, requires_grad=True)

        def of_critic(x, action):
            with torch.no_grad():
                goal = 1 + 0.9 * target(torch.cat([x, actor(x).tanh()], 1)) - log_alpha.exp()
            return F.mse_loss(critic(torch.cat([x, action], 1)), goal)

        def of_actor(x):
            cost = (action := actor(x).tanh()).square().sum(1, keepdim=True)
            return (log_alpha.exp().detach() * cost - critic(torch.cat([x, action], 1))).mean(), cost

        first, second = make(of_critic, adam(critic)), make(of_actor, adam(actor))
        third = make(lambda cost: -(log_alpha.exp() * (cost - 4)).mean(), optim.Adam([log_alpha], 1e-2))
        for _ in range(5):
            x, action = batch()
            found += [first(x, action), result := second(x), third(result[1].detach())]
            polyak(target, critic)
        return found, seen(actor, critic, target), log_alpha.detach(), log_alpha.grad

    compare(program, 12)


def test_an_ema_that_the_function_updates_in_place(compare):
    def loss(model, x, y):
        polyak(model[1], model[0])
        return squared_error(model[0], x, y + model[1](x).detach())

    compare(loop(loss, two, optimizer=lambda model: adam(model[0])), 4)


def test_a_gan_that_toggles_requires_grad_and_clips_weights(compare):
    def program(make):
        maker, judge, found = mlp(4, 32, 8), mlp(8, 32, 4), []
        of_judge = make(
            lambda x, z: F.softplus(judge(maker(z).detach())).mean() + F.softplus(-judge(x)).mean(),
            optim.RMSprop(judge.parameters(), 1e-3, eps=1e-4),
        )
        of_maker = make(lambda z: F.softplus(-judge(maker(z))).mean(), adam(maker, betas=(0.5, 0.9)))
        for _ in range(4):
            judge.requires_grad_(True)
            found.append(of_judge(*batch()))
            for p in judge.parameters():
                p.data.clamp_(-0.2, 0.2)
            judge.requires_grad_(False)
            found.append(of_maker(batch()[1]))
        return found, seen(maker, judge)

    compare(program, 6)


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm], ids=["old", "new"])
def test_spectral_norm(norm, compare):
    def build():
        norm((model := mlp(8, 32, 4))[0])
        return model

    compare(loop(build=build), 3)


def test_a_vae_with_noise_and_a_weight_that_is_annealed_in_place(compare):
    def program(make):
        encoder, decoder, beta = mlp(8, 32, 8), mlp(4, 32, 8), torch.zeros((), device=DEVICE)

        def loss(x):
            mean, log_variance = encoder(x).chunk(2, 1)
            z = mean + (log_variance / 2).exp() * torch.randn(64, 4, device=DEVICE)
            divergence = -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum(1).mean()
            return F.mse_loss(decoder(z), x) + beta * divergence, divergence

        step = make(loss, adam(encoder, decoder))
        return [(beta.fill_(i / 5).clone(), step(batch()[0])) for i in range(5)], seen(encoder, decoder)

    compare(program, 4)


def test_a_weight_on_the_cpu_that_changes_with_each_epoch(compare):
    def program(make):
        model = mlp(8, 32, 4)
        step = make(lambda x, y, weight: weight * squared_error(model, x, y), sgd(model))
        return [step(*batch(), torch.tensor(1.0 + i // 5)) for i in range(15)], seen(model)

    compare(program, 12)


def test_a_pinn_with_torch_func(compare):
    def loss(model, x, y):
        _, slope = torch.func.jvp(model, (x,), (torch.ones_like(x),))
        return F.mse_loss(slope, y) + squared_error(model, x, y)

    compare(loop(loss), 4)


def test_a_field_that_samples_its_own_batch_and_has_no_arguments(compare):
    def program(make):
        model, (x, y) = mlp(8, 32, 4), batch(256)

        def loss():
            rows = torch.randint(256, (64,), device=DEVICE)
            return squared_error(model, x[rows].sin(), y[rows])

        step = make(loss, adam(model))
        return [step() for _ in range(5)], seen(model)

    compare(program, 4)


def tokens():
    return (torch.randint(32, (4, 8), device=DEVICE), torch.randint(32, (4, 8), device=DEVICE))


def test_tied_embeddings_with_padding(compare):
    def build():
        model = nn.Sequential(nn.Embedding(32, 8, padding_idx=0), nn.Tanh(), nn.Linear(8, 32, bias=False))
        model[2].weight = model[0].weight
        return model

    def loss(model, x, y):
        return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), ignore_index=0)

    compare(loop(loss, build, data=tokens), 4)


def test_a_gru_cell_whose_state_goes_from_result_to_argument(compare):
    def program(make):
        cell, found, h = nn.GRUCell(8, 4).to(DEVICE), [], torch.zeros(64, 4, device=DEVICE)

        def loss(x, y, h):
            h = cell(-x, cell(x, h))
            return F.mse_loss(h, y), h

        step = make(loss, adam(cell), 0.1)
        for _ in range(5):
            found.append(step(*batch(), h))
            h = found[-1][1].detach()
        return found, seen(cell)

    compare(program, 4)


def test_a_transformer_layer_with_dropout_and_validation():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 32, 0.3, batch_first=True).to(DEVICE)
    x, runs = torch.randn(4, 8, 32, device=DEVICE), []
    step = train_step(lambda x: F.mse_loss(layer(x), x), optim.AdamW(layer.parameters(), 0.0), 1.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):  # the first run starts with the plain step, and the second with a replay
            torch.manual_seed(1)
            runs.append([(step(x), layer.linear1.weight.grad.clone()) for _ in range(3)])
            with torch.inference_mode():
                layer.eval()(x)
            layer.train()
    assert_close(*runs, 1e-5)
    assert len({float(loss) for loss, _ in runs[1]}) == 3
    assert not [str(x.message) for x in caught if "fusion-backend" in str(x.message)]


def test_a_channels_last_conv_net_with_validation_and_an_averaged_model(compare):
    def program(make):
        model, found = conv_net().to(DEVICE, memory_format=torch.channels_last), []
        average = optim.swa_utils.AveragedModel(model, use_buffers=False)
        step = make(lambda x, y: squared_error(model, x, y), sgd(model))
        for i in range(6):
            x, y = images()
            found.append(step(x.contiguous(memory_format=torch.channels_last), y))
            average.update_parameters(model)
            with torch.inference_mode():
                found.append(model.eval()(x))
            model.train()
            if i == 3:
                model[1].reset_running_stats()
        return found, seen(model, average)

    compare(program, 5, 2e-3)


def test_a_loader_with_pinned_memory_schedulers_and_a_checkpoint_mapped_to_the_gpu(compare):
    def program(make):
        model, found = mlp(8, 32, 4), []
        data = torch.utils.data.TensorDataset(torch.randn(150, 8), torch.randn(150, 4))
        loader = torch.utils.data.DataLoader(data, 64, shuffle=True, pin_memory=True)
        step = make(lambda x, y: squared_error(model, x, y), optimizer := adam(model))
        warm = optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
        plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
        for epoch in range(4):
            for pair in loader:
                found.append(step(*(x.to(DEVICE, non_blocking=True) for x in pair)))
                warm.step()
            plateau.step(1.0)
            if epoch == 1:
                torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
                weights, state = torch.load(io.BytesIO(file.getvalue()), map_location=DEVICE)
                model.load_state_dict(weights), optimizer.load_state_dict(state)
        return found, seen(model), [float(x["step"]) for x in optimizer.state.values()]

    compare(program, 8)


def test_two_tasks_share_a_trunk_and_an_optimizer(compare):
    def program(make):
        trunk, heads = mlp(8, 32), nn.ModuleList([mlp(32, 4), mlp(32, 4)])
        optimizer, found = adam(trunk, heads), []
        steps = [make(lambda x, y, head=head: F.mse_loss(head(trunk(x).tanh()), y), optimizer) for head in heads]
        for i in (0, 0, 1, 0, 1, 1, 0, 0, 0, 1):
            found += [steps[i](*batch()), seen(trunk, heads)]
        return found, optimizer.state_dict()["state"]

    compare(program, 7)


def test_metrics_that_add_up_in_buffers_and_arguments(compare):
    def program(make):
        model, found = with_buffer(), []

        def loss(x, y, total):
            error = (model(x) - y).square().mean(0)
            model.average.add_(error.detach())
            total += error.detach().sum()
            return error.mean()

        step = make(loss, adam(model))
        for _ in range(2):
            found.append(total := torch.zeros((), device=DEVICE))
            found += [step(*batch(), total) for _ in range(3)]
        return found, seen(model)

    compare(program, 5)


def test_a_time_slice_of_a_large_buffer(compare):
    buffer = torch.randn(64, 1 << 14, 8, device=DEVICE)
    compare(loop(data=lambda: (buffer[:, int(torch.randint(100, ()))], batch()[1])), 3)


def test_a_sweep_does_not_keep_the_memory_of_dropped_steps():
    sizes = []
    for _ in range(3):
        model = mlp(8, 32, 4)
        model.register_buffer("table", torch.zeros(1 << 22, device=DEVICE))  # 16 MiB
        step = train_step(lambda x, y, m=model: squared_error(m, x, y + m.table[:4]), adam(model))
        step(*batch()), step(*batch())
        del step, model
        gc.collect(), gc.collect()
        sizes.append(torch.cuda.memory_allocated())
    assert sizes[2] - sizes[0] < 1 << 23, sizes  # with no torch.compiler.reset()


def test_results_that_share_memory_go_on_sharing_it(compare):
    def program(make):
        model, found = mlp(8, 32, 4), []
        model.state = torch.zeros(64, 4, device=DEVICE)

        def loss(x, y):
            h = model(x) + 0.5 * model.state
            model.state = h.detach()
            return F.mse_loss(h, y), h[1:, ::2], torch.ones(()), h.t()

        step = make(loss, adam(model))
        for _ in range(5):
            found.append(step(*batch()))
            found[-1][1][::3] = 0  # as at the end of some episodes
        return found, seen(model)

    compare(program, 3)


def test_results_that_view_an_input_or_a_parameter_go_on_viewing_it(compare):
    def program(make):
        model, found = mlp(8, 32, 4), []
        model.last = torch.zeros(64, 4, device=DEVICE)

        def loss(x, y):
            error = F.mse_loss(model(x) + model.last, y)
            model.last = x[:, 2:6]
            return error, x[1:, ::2], model[0].weight.t()[2], y.view(torch.int32)

        step = make(loss, adam(model))
        for i in range(7):
            x, y = batch()
            x = torch.cat([x, x])[i : i + 64]
            found.append((x, y, *step(x, y)))
            x[::3] = 0  # which reaches a result and the kept state
            found[-1][-1][0] = 0  # and this the argument
        return found, seen(model)

    compare(program, 3)


def test_another_thread_moves_batches_during_a_capture(compare, monkeypatch):
    begin, moved = torch.cuda.CUDAGraph.capture_begin, []

    def begin_and_prefetch(*args, **kwargs):
        begin(*args, **kwargs)
        with ThreadPoolExecutor(1) as pool:
            moved.append(pool.submit(lambda: torch.ones(5).to(DEVICE).sum().item()).result())

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", begin_and_prefetch)
    compare(loop(), 3)
    assert moved == [5]


def test_a_graph_of_the_users_keeps_its_cublas_workspace(compare):
    a, b = torch.randn(16, 1 << 16, device=DEVICE), torch.randn(1 << 16, 16, device=DEVICE)  # a sum that is split
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        expected = a @ b
    with torch.cuda.graph(graph, stream=stream):
        product = a @ b

    def large_blocks():
        blocks = (
            x for each in torch.cuda.memory_snapshot() if each["stream"] == stream.cuda_stream for x in each["blocks"]
        )
        return {x["address"] for x in blocks if x["state"] == "active_allocated" and x["size"] > 1 << 20}

    workspaces = large_blocks()
    compare(loop(), 3)
    assert workspaces and large_blocks() == workspaces
    graph.replay()
    assert torch.equal(product, expected)


def test_a_step_outlives_the_freeing_of_cublas_workspaces(compare):
    def program(make):
        model, found = mlp(8, 32, 4).double(), []  # which cuBLAS multiplies
        step = make(lambda x, y: squared_error(model, x, y), adam(model))
        for _ in range(5):
            found.append(step(*(x.double() for x in batch(1 << 16))))
            torch._C._cuda_clearCublasWorkspaces()  # as reduce-overhead does
            torch.cuda.empty_cache()
        return found, model.state_dict()

    compare(program, 3)


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients(table, compare):
    def program(make):
        model = nn.Sequential(table(20, 8, sparse=True), mlp(8, 32, 4)).to(DEVICE)
        step = make(lambda index: model(index).square().mean(), optim.SGD(model.parameters(), 0.1))
        return [step(torch.randint(20, (16, 3), device=DEVICE)) for _ in range(3)], model.state_dict()

    compare(program, FALLBACK)


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo"), monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    dist.init_process_group("nccl", f"tcp://127.0.0.1:{port}", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
def test_a_one_process_group(kind, group, compare):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def program(make):
        model = mlp(8, 32, 4)
        if kind == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh(DEVICE, (1,)))
        step = make(lambda x, y: squared_error(model, x, y), adam(model), 0.5)
        found = [step(*batch()) for _ in range(4)]
        return found, [x.full_tensor() if kind == "fsdp2" else x for x in model.state_dict().values()]

    compare(program, FALLBACK)
