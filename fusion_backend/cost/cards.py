"""The rates that NVIDIA publishes for some common cards, and those that are taken for any other."""

from typing import NamedTuple

from ..runtime.plan import Gpu


class Rates(NamedTuple):
    """Products are in dense TFLOP/s, with sums in float32."""

    float32: float
    tf32: float
    half: float
    gigabytes: float  # a second, from memory


class Card(NamedTuple):
    gpu: Gpu
    rates: Rates


CARDS = {
    "h100": Card(Gpu(90, 132, 227 << 10), Rates(67, 495, 989, 3350)),
    "a100": Card(Gpu(80, 108, 163 << 10), Rates(19.5, 156, 312, 2039)),
    "rtx3090": Card(Gpu(86, 82, 99 << 10), Rates(35.6, 35.6, 71, 936)),
    "rtx4090": Card(Gpu(89, 128, 99 << 10), Rates(82.6, 82.6, 165.2, 1008)),
    "l4": Card(Gpu(89, 58, 99 << 10), Rates(30.3, 60, 121, 300)),
    "rtx5090": Card(Gpu(120, 170, 99 << 10), Rates(104.8, 104.8, 209.5, 1792)),
}


def rates_of(gpu: Gpu) -> Rates:
    """Those of the card with the nearest architecture, scaled by the number of multiprocessors."""
    listed = min(CARDS.values(), key=lambda card: (card.gpu != gpu, abs(card.gpu.architecture - gpu.architecture)))
    return Rates(*(rate * gpu.multiprocessors / listed.gpu.multiprocessors for rate in listed.rates))
