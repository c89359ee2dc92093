"""Five models of tests/acceptance/fields.py in JAX. Weights have the names and layouts of PyTorch's parameters."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from harness.jax_runner import Forward, Weights
from jax import Array

LOG_TWO_PI = math.log(2 * math.pi)


def linear(weights: Weights, name: str, x: Array) -> Array:
    return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]


def mlp(weights: Weights, name: str, x: Array, activation: Callable[[Array], Array] = jnp.tanh) -> Array:
    """An `nn.Sequential` whose layers have the even places."""
    x, place = linear(weights, f"{name}.0", x), 2
    while f"{name}.{place}.weight" in weights:
        x, place = linear(weights, f"{name}.{place}", activation(x)), place + 2
    return x


def ppo(weights: Weights, obs: Array, action: Array, old_logp: Array, adv: Array, returns: Array) -> Array:
    log_std = weights["log_std"]
    z = (action - mlp(weights, "actor", obs)) / jnp.exp(log_std)
    ratio = jnp.exp((-0.5 * (z**2 + LOG_TWO_PI) - log_std).sum(1) - old_logp)
    adv = (adv - adv.mean()) / (adv.std(ddof=1) + 1e-8)
    policy_loss = jnp.maximum(-adv * ratio, -adv * ratio.clip(0.8, 1.2)).mean()
    value_loss = 0.5 * ((mlp(weights, "critic", obs)[:, 0] - returns) ** 2).mean()
    entropy = (0.5 * (1 + LOG_TWO_PI) + log_std).sum()
    return policy_loss + 0.5 * value_loss - 0.01 * entropy


def realnvp(weights: Weights, x: Array, couplings: int = 8) -> Array:
    logdet = jnp.zeros(len(x))
    for i in range(couplings):
        a, b = jnp.split(x, 2, -1)
        s, t = jnp.split(mlp(weights, f"nets.{i}", a, jax.nn.relu), 2, -1)
        s = jnp.tanh(s)
        x, logdet = jnp.concatenate([b * jnp.exp(s) + t, a], -1), logdet + s.sum(-1)
    return -0.5 * (x**2 + LOG_TWO_PI).sum(-1) + logdet


def neural_ode_rk4(weights: Weights, y: Array, steps: int = 8) -> Array:
    def field(t: float, y: Array) -> Array:
        return mlp(weights, "net", jnp.concatenate([y, jnp.full_like(y[:, :1], t)], -1))

    dt = 1 / steps
    for i in range(steps):
        t = i * dt
        k1 = field(t, y)
        k2 = field(t + dt / 2, y + dt / 2 * k1)
        k3 = field(t + dt / 2, y + dt / 2 * k2)
        k4 = field(t + dt, y + dt * k3)
        y = y + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return y


def lstm_policy(weights: Weights, obs: Array, done: Array, h: Array, c: Array) -> tuple[Array, Array]:
    states = []
    for x, ended in zip(jnp.tanh(mlp(weights, "enc", obs)), done, strict=True):
        keep = 1 - ended[:, None]
        from_input = x @ weights["cell.weight_ih"].T + weights["cell.bias_ih"]
        from_state = (h * keep) @ weights["cell.weight_hh"].T + weights["cell.bias_hh"]
        i, f, g, o = jnp.split(from_input + from_state, 4, -1)
        c = jax.nn.sigmoid(f) * (c * keep) + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        states.append(h)
    out = jnp.stack(states)
    return jax.nn.log_softmax(linear(weights, "pi", out)), linear(weights, "v", out)


def pinn_burgers(weights: Weights, x: Array, t: Array, xt_boundary: Array, u_boundary: Array) -> Array:
    def u_sum(x: Array, t: Array) -> tuple[Array, Array]:
        u = mlp(weights, "net", jnp.concatenate([x, t], -1))
        return u.sum(), u

    def u_x_sum(x: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        (u_x, u_t), u = jax.grad(u_sum, argnums=(0, 1), has_aux=True)(x, t)
        return u_x.sum(), (u, u_x, u_t)

    u_xx, (u, u_x, u_t) = jax.grad(u_x_sum, has_aux=True)(x)
    residual = u_t + u * u_x - (0.01 / math.pi) * u_xx
    return (residual**2).mean() + ((mlp(weights, "net", xt_boundary) - u_boundary) ** 2).mean()


FORWARD: dict[str, Forward] = {x.__name__: x for x in (ppo, realnvp, neural_ode_rk4, lstm_policy, pinn_burgers)}
