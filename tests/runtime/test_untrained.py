"""What only an untrained output depends on gets no gradient, and all else gets eager's."""

from collections import Counter
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, compiled, ops_run
from torch import nn
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

PATHS = {
    "direct": {"fuse": "always"},
    "inductor": {"fuse": "never"},
    "eager": {"fuse": "always", "remainder": "eager", "fallback_random": False},
}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def two_heads(net, h):
    return net.actor(h), net.critic(h)


def views_of_one_head(net, h):
    return *net.actor(h).chunk(2, 1), net.critic(h)[:, 0]


def in_place_before_the_heads(net, h):
    h = net.extra(h).relu_()
    return net.actor(h), net.critic(h)


def a_detached_critic(net, h):
    value = net.critic(h)
    with torch.no_grad():
        target = net.extra(h)
    return net.actor(h) * value.detach() + target, value, net.extra(h)


def a_write_to_a_slice(net, h):
    y, value = net.actor(h), net.critic(h)
    first = y[:, :4]
    y[:, :2] = value[:, :2]
    return first * 2, net.extra(h)


def a_write_through_a_view(net, h):
    y = torch.zeros_like(h)
    y[:, :4].add_(net.critic(h)[:, :4])
    return y, net.extra(h)


def a_write_to_a_list(net, h):
    y = net.actor(h)
    torch._foreach_add_([y], [net.critic(h)])
    return y, net.extra(h)


def a_function_and_a_checkpoint(net, h):
    y = checkpoint(lambda h: net.critic(h).sin(), h, use_reentrant=False)
    return Doubled.apply(net.actor(h)) + y, net.extra(h)


def a_branch(net, h):
    y = torch.cond(h.sum() > 1e9, lambda h: net.actor(h), lambda h: net.actor(h) + net.critic(h), (h,))
    return y, net.extra(h)


def detached_after_its_use(net, h):
    value = net.critic(h)
    y = net.actor(h) + value
    value.detach_()
    return y, value, net.extra(h)


def an_earlier_graph(net, h):
    value = net.critic(h.detach())
    torch._dynamo.graph_break()
    return net.actor(net.extra(torch.ones_like(value))), value.sin()


def agree(run, forward, net, trained):
    def gradients(function):
        net.zero_grad()
        outputs = function(torch.ones(16, 8, device=DEVICE))
        sum(outputs[i].sum() for i in trained).backward()
        return {name: x.grad for name, x in net.named_parameters()}

    found = gradients(run)
    torch.testing.assert_close(found, gradients(forward), rtol=1e-4, atol=1e-4)
    return found


@pytest.fixture
def net():
    return nn.ModuleDict({name: nn.Linear(8, 8) for name in ("trunk", "actor", "critic", "extra")}).to(DEVICE)


@pytest.mark.parametrize("path", PATHS)
def test_a_head_that_is_trained_only_now_and_then(net, path):
    def forward(x):
        return two_heads(net, net.trunk(x).tanh())

    run = compiled(forward, PATHS[path])
    assert agree(run, forward, net, [0])["critic.weight"] is None
    assert agree(run, forward, net, [0, 1])["critic.weight"] is not None
    assert agree(run, forward, net, [1])["actor.weight"] is None
    assert ("fusion::linear_forward" in ops_run(lambda: run(torch.ones(16, 8, device=DEVICE)))) == (path != "inductor")


@pytest.mark.parametrize(
    "heads",
    [
        views_of_one_head,
        in_place_before_the_heads,
        a_detached_critic,
        a_write_to_a_slice,
        a_write_through_a_view,
        a_write_to_a_list,
        a_function_and_a_checkpoint,
        an_earlier_graph,
    ],
)
def test_only_the_first_or_the_last_output_is_trained(net, heads):
    def forward(x):
        return heads(net, net.trunk(x).tanh())

    run = compiled(forward, PATHS["eager"])
    for trained in ([0], [-1]):
        assert any(x is None for x in agree(run, forward, net, trained).values())


@pytest.mark.parametrize("heads", [a_branch, detached_after_its_use])
def test_a_gradient_that_is_hard_to_follow_is_kept(net, heads):
    def forward(x):
        return heads(net, net.trunk(x))

    assert agree(compiled(forward, PATHS["eager"]), forward, net, [0])["critic.weight"] is not None


def test_a_write_to_an_input_that_has_a_gradient(net):
    def inner(h):
        h += net.critic(h.detach().clone())
        return net.actor(torch.ones_like(h)), net.extra(torch.ones_like(h))

    def forward(inner):
        return lambda x: (inner(h := net.trunk(x))[0], h)

    run = forward(compiled(inner, PATHS["eager"]))
    assert agree(run, forward(inner), net, [0])["critic.weight"] is None
    net.zero_grad()
    run(torch.ones(16, 8, device=DEVICE))[1].sum().backward()
    assert net.critic.weight.grad.any() and net.trunk.weight.grad.any()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("part", [lambda h: h, lambda h: h[4:]], ids=["whole", "a slice"])
def test_a_written_input_is_one_more_output(net, path, part):
    def inner(h, x):
        h.add_(net.extra(x[: len(h)]))
        return net.critic(x)

    def forward(inner):
        return lambda x: (inner(part(h := net.trunk(x)), x), h)

    run = forward(compiled(inner, PATHS[path]))
    assert agree(run, forward(inner), net, [0])["extra.weight"] is None
    assert agree(run, forward(inner), net, [1])["critic.weight"] is None
    agree(run, forward(inner), net, [0, 1])


def test_an_input_is_not_reached_through_what_was_written_to_it(net):
    def inner(h, x):
        h[0] = net.actor.bias
        return net.actor(x)

    def forward(inner):
        return lambda x: (inner(net.trunk(x), x),)

    assert agree(forward(compiled(inner, PATHS["eager"])), forward(inner), net, [0])["trunk.weight"] is None


@pytest.mark.parametrize("heads", [two_heads, an_earlier_graph])
def test_a_parameters_hook_is_not_called_without_a_gradient(net, heads):
    def forward(x):
        return heads(net, net.trunk(x).tanh())

    handles = [x.register_hook(lambda grad: grad.clamp(-1, 1)) for x in net.parameters()]
    run = compiled(forward, PATHS["eager"])
    assert agree(run, forward, net, [0])["critic.weight"] is None
    assert agree(run, forward, net, [1])["critic.bias"].abs().max() == 1
    for handle in handles:
        handle.remove()
    assert agree(run, forward, net, [1])["critic.bias"].abs().max() > 1


def behind_the_critic(net, path, prepare):
    """The compiled and the eager function. The critic's input comes from `extra`, outside the graph."""

    def heads(x, h):
        return net.actor(net.trunk(x).tanh()), net.critic(net.critic(h).tanh())

    def forward(heads):
        return lambda x: (*heads(x, h := prepare(net.extra(x))), h)

    return forward(compiled(heads, PATHS[path])), forward(heads)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("later", [lambda h: h, lambda h: h.sin() + h], ids=["the input", "an earlier tensor"])
def test_a_hook_before_an_untrained_output_gets_a_tensor(net, path, later):
    def prepare(h):
        h.register_hook(lambda grad: grad * 2)
        return later(h)

    run, forward = behind_the_critic(net, path, prepare)
    run(torch.ones(16, 8, device=DEVICE))[0].sum().backward()
    assert net.actor.weight.grad.any() and net.critic.weight.grad is None and net.extra.weight.grad is None
    assert agree(run, forward, net, [0, 2])["critic.weight"] is None
    agree(run, forward, net, [1])


def replaced(hook, retains=False):
    def prepare(h):
        h.register_hook(hook)
        if retains:
            h.retain_grad()
        return h.sin()

    return prepare


REPLACING = {
    "with noise": replaced(lambda grad: grad + 0.5),
    "in place": replaced(lambda grad: grad.add_(1)),
    "through NumPy": replaced(lambda grad: torch.from_numpy(grad.cpu().numpy() + 1).to(DEVICE)),
    "through a list": replaced(lambda grad: torch.tensor(grad.tolist(), device=DEVICE)),
    "by a constant": replaced(lambda grad: torch.ones(16, 8, device=DEVICE)),
    "by ones like it": replaced(torch.ones_like),
    "beside a retained gradient": replaced(torch.neg, retains=True),
    "after another graph": lambda h: replaced(torch.neg)(torch.compile(torch.tanh, backend="aot_eager")(h)),
}


@pytest.mark.parametrize("name", REPLACING)
def test_a_hook_that_replaces_the_zeros_trains_nothing(net, name):
    run, forward = behind_the_critic(net, "direct", REPLACING[name])
    assert agree(run, forward, net, [0])["extra.weight"] is None
    assert agree(run, forward, net, [0, 2])["extra.weight"] is not None


@pytest.mark.parametrize("is_first", [False, True])
def test_a_gradient_of_zeros_beside_an_untrained_output_is_kept(net, is_first):
    def gradient(heads):
        net.zero_grad()
        h = net.extra(x := torch.ones(16, 8, device=DEVICE))
        h.register_hook(lambda grad: grad + 1)
        early = 0 * h.sum()
        action, _ = heads(x, h)
        (action.sum() + (early if is_first else 0 * h.sum())).backward()
        return net.extra.weight.grad

    def heads(x, h):
        return net.actor(x), net.critic(h)

    assert torch.equal(gradient(compiled(heads, PATHS["direct"])), gradient(heads))


def counting_flops(net):
    return FlopCounterMode(display=False)


def with_module_hook(net):
    return net.extra.register_full_backward_hook(lambda module, given, taken: None)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("context", [counting_flops, with_module_hook])
@pytest.mark.parametrize("trained", [[0], [0, 2], [0, 3]])
def test_a_real_gradient_beside_the_zeros_is_kept(net, path, context, trained):
    def gradients(heads):
        net.zero_grad()
        with context(net) if context is with_module_hook else nullcontext():
            x = torch.ones(16, 8, device=DEVICE)
            early = net.trunk(x)
            h = net.extra(early).sin()
            h.grad_fn.register_hook(lambda given, taken: tuple(x if x is None else x * 1 for x in given))
            outputs = (*heads(x, h), h, early)
        with context(net) if context is counting_flops else nullcontext():
            sum(outputs[i].sum() for i in trained).backward()
        return {name: x.grad for name, x in net.named_parameters()}

    def heads(x, h):
        return net.actor(x), net.critic(h)

    torch.testing.assert_close(gradients(compiled(heads, PATHS[path])), gradients(heads))


def frees(latest, grad):
    latest.update(seen=grad)


def reads(latest, grad):
    latest["norms"] = [x.norm() for x in latest.get("seen", ()) if x is not None]


@pytest.mark.parametrize("hook", [frees, reads])
def test_a_real_gradient_is_kept_if_its_hook_has_the_zeros_from_elsewhere(net, hook):
    def gradient(heads):
        net.zero_grad()
        latest, h = {}, net.extra(x := torch.ones(16, 8, device=DEVICE))
        h.register_hook(lambda grad: hook(latest, grad))
        action, _ = heads(x, h)
        action.grad_fn.register_hook(lambda given, taken: latest.update(seen=given))
        (action.sum() + h.sum()).backward()
        return net.extra.weight.grad

    def heads(x, h):
        return net.actor(x), net.critic(h)

    assert torch.equal(gradient(compiled(heads, PATHS["direct"])), gradient(heads))


def through_sparse(net, h):
    return F.embedding(torch.arange(16, device=DEVICE) % 8, 2 * net.extra.weight, sparse=True)


def through_nested(net, h):
    offsets = torch.tensor([0, 5, 16], device=DEVICE)
    return torch.nested.nested_tensor_from_jagged(h, offsets).sin().values()


@pytest.mark.parametrize("prepare", [through_sparse, through_nested])
def test_the_zeros_pass_tensors_of_other_layouts(net, prepare):
    run, forward = behind_the_critic(net, "direct", lambda h: prepare(net, h).clone())
    assert agree(run, forward, net, [0])["extra.weight"] is None


def test_a_nested_tensor_without_sizes_is_passed(net):
    def prepare(h):
        return torch.nested.as_nested_tensor(list(h.split(8))).relu().to_padded_tensor(0.0).flatten(0, 1)

    behind_the_critic(net, "direct", prepare)[0](torch.ones(16, 8, device=DEVICE))[0].sum().backward()
    assert net.actor.weight.grad.any() and net.critic.weight.grad is None


@pytest.mark.parametrize("path", PATHS)
def test_an_output_that_views_an_earlier_graphs_result(net, path):
    def forward(wrap):
        encode = wrap(lambda x: (net.critic(x), net.trunk(x).tanh()))
        decode = wrap(lambda h: (h @ net.trunk.weight, h[:, 0]))
        return lambda x: decode(encode(x)[1].view(2, 8, 8))

    run = forward(lambda function: compiled(function, PATHS[path]))
    for trained in ([0, 1], [0], [1]):
        assert agree(run, forward(lambda function: function), net, trained)["critic.weight"] is None


def test_a_function_has_none_for_a_result_before_an_untrained_output(net):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x.clone(), x.clone()

        @staticmethod
        def backward(ctx, first, second):
            return first if second is None else 2 * first

    def forward(heads):
        return lambda x: (heads(*Pair.apply(net.trunk(x)))[0],)

    def heads(a, b):
        return net.actor(a), net.critic(b)

    agree(forward(compiled(heads, PATHS["direct"])), forward(heads), net, [0])


def test_compiled_autograd_follows_a_plain_pass(net):
    action, value, _ = behind_the_critic(net, "direct", torch.sin)[0](torch.ones(16, 8, device=DEVICE))
    action.sum().backward(retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        value.sum().backward()
    assert net.extra.weight.grad.any()


def test_a_reentrant_checkpoint_in_the_graph_reaches_all_of_its_inputs(net):
    def forward(x):
        return *checkpoint(partial(two_heads, net), net.trunk(x), use_reentrant=True), net.extra(x)

    run = compiled(forward, PATHS["eager"])
    assert not agree(run, forward, net, [0])["critic.weight"].any()
    assert agree(run, forward, net, [2])["critic.weight"] is None


def test_a_reentrant_checkpoint_before_an_untrained_output_is_not_run(net):
    def prepare(h):
        return checkpoint(lambda scale, h: scale * net.inner(h), 2.0, h, use_reentrant=True)

    net["inner"] = nn.Linear(8, 8).to(DEVICE)
    run, forward = behind_the_critic(net, "direct", prepare)
    assert agree(run, forward, net, [0])["inner.weight"] is None
    assert agree(run, forward, net, [1])["inner.weight"].any()


def watched(h):
    h.register_hook(lambda grad: print(grad.norm()))
    return h.sin()


@pytest.mark.parametrize(
    "prepare",
    [watched, Doubled.apply, lambda h: h + h + h.tanh() * h, lambda h: torch.cat(h.chunk(2)[::-1])],
    ids=["a hook that only reads", "a function", "paths that meet", "several results"],
)
def test_parameters_further_back_get_no_gradient(net, prepare):
    run, forward = behind_the_critic(net, "direct", prepare)
    assert agree(run, forward, net, [0])["extra.weight"] is None
    assert agree(run, forward, net, [0, 2])["extra.weight"].any()


def test_passes_through_a_retained_graph_do_not_affect_each_other(net):
    def prepare(h):
        h.register_hook(lambda grad: seen.append(grad.any().item()))
        return h.sin()

    seen = []
    action, value, h = behind_the_critic(net, "direct", prepare)[0](torch.ones(16, 8, device=DEVICE))
    torch.autograd.grad(action.sum(), h, retain_graph=True, allow_unused=True)  # which stops at h
    action.sum().backward(retain_graph=True)
    assert net.extra.weight.grad is None
    value.sum().backward()
    assert net.extra.weight.grad.any() and seen == [False, True]


def on_each(register):
    return lambda leaves, note: [register(x, lambda *_, x=x: note(x)) for x in leaves]


def on_each_node(method):
    def register(leaves, note):
        nodes = [get_gradient_edge(x).node for x in leaves]
        return nodes, [getattr(node, method)(lambda *_, x=x: note(x)) for node, x in zip(nodes, leaves)]

    return register


def on_several(which, mode="all"):
    def register(leaves, note):
        def hook(grads):
            note(tuple(x is None for x in grads) if mode == "all" else grads is None)

        return register_multi_grad_hook(leaves[which], hook, mode=mode)

    return register


HOOKS = {
    "on a tensor": on_each(torch.Tensor.register_hook),
    "after accumulating": on_each(torch.Tensor.register_post_accumulate_grad_hook),
    "before a node": on_each_node("register_prehook"),
    "after a node": on_each_node("register_hook"),
    "on all": on_several(slice(None)),
    "on all of one head": on_several(slice(4, 6)),
    "on any": on_several(slice(2, 6), "any"),
}


@pytest.mark.parametrize("name", HOOKS)
def test_a_parameters_hooks_are_called_when_eager_calls_them(net, name):
    def forward(x):
        return two_heads(net, net.trunk(x).tanh())

    def seen(function, loss):
        calls.clear()
        loss(*function(torch.ones(16, 8, device=DEVICE))).backward()  # which adds to the earlier gradients
        return Counter(calls)

    calls, run = [], compiled(forward, PATHS["direct"])
    kept = HOOKS[name](list(net.parameters()), calls.append)
    losses = (lambda a, b: a.sum(), lambda a, b: b.sum(), lambda a, b: a.sum() + net.critic.bias.sum())
    expected = [seen(forward, loss) for loss in losses]
    assert [seen(run, loss) for loss in 2 * losses] == 2 * expected and any(expected) and kept


@pytest.mark.parametrize("path", PATHS)
def test_an_optimizer_in_the_backward_pass_leaves_an_untrained_head_alone(net, path):
    def update(x):
        x.data.mul_(0.5).sub_(x.grad)
        x.grad = None

    before = net.critic.weight.clone()
    handles = [x.register_post_accumulate_grad_hook(update) for x in net.parameters()]
    run, x = compiled(lambda x: two_heads(net, net.trunk(x).tanh()), PATHS[path]), torch.ones(16, 8, device=DEVICE)
    run(x)[0].sum().backward()
    assert torch.equal(net.critic.weight, before)
    run(x)[1].sum().backward()
    assert not torch.equal(net.critic.weight, before) and net.critic.weight.grad is None
    for handle in handles:
        handle.remove()
    run(x)[1].sum().backward()
    assert net.critic.weight.grad is not None


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("heads", [1, 2])
def test_compiled_autograd_takes_a_graph_with_two_heads(path, heads):
    trunk, actor, critic = (nn.Linear(8, 8).to(DEVICE) for _ in range(3))
    x = torch.randn(12, 8, device=DEVICE)

    def both(x):
        return actor(h := trunk(x).tanh()), critic(h)

    def loss(run):
        return sum(y.sin().mean() for y in run(x)[:heads])

    ours = loss(torch.compile(both, backend="fusion", options=PATHS[path]))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        ours.backward()
    torch.testing.assert_close(trunk.weight.grad, torch.autograd.grad(loss(both), trunk.weight)[0])


@pytest.mark.parametrize("path", PATHS)
def test_compiled_autograd_leaves_an_untrained_head_alone(net, path):
    def heads(x):
        return two_heads(net, net.trunk(x).tanh())

    def step(x):
        heads(x)[0].sum().backward()

    x = torch.ones(16, 8, device=DEVICE)
    torch.compile(heads, backend="fusion", options=PATHS[path])(x)
    with torch._dynamo.config.patch(compiled_autograd=True):
        for function in (step, heads):
            net.zero_grad()
            if outputs := torch.compile(function, backend="fusion", options=PATHS[path])(x):
                torch.compile(lambda y: y.backward(), backend="eager")(outputs[0].sum())
            assert net.critic.weight.grad is None
            torch.testing.assert_close(net.trunk.weight.grad, *torch.autograd.grad(heads(x)[0].sum(), net.trunk.weight))
