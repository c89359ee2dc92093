"""What a GPU achieves, by the rates that NVIDIA publishes for some common cards."""

from typing import NamedTuple

from ..runtime.plan import Gpu

_LIBRARY_SHARE = 0.8  # of a published rate, that cuBLAS reaches
_COPY_SHARE = 0.87


class Rates(NamedTuple):
    """Products are in dense TFLOP/s, with sums in float32."""

    float32: float
    tf32: float
    half: float
    gigabytes: float  # a second, from memory
    gigahertz: float

    def spending(self, cycles: float) -> float:
        """The µs that those take."""
        return cycles / (1e3 * self.gigahertz)

    def moving(self, size: float) -> float:
        """The µs that so many bytes take."""
        return size / (1e3 * self.gigabytes)


class Card(NamedTuple):
    gpu: Gpu
    rates: Rates


CARDS = {
    "h100": Card(Gpu(90, 132, 227 << 10), Rates(67, 495, 989, 3350, 1.98)),
    "a100": Card(Gpu(80, 108, 163 << 10), Rates(19.5, 156, 312, 2039, 1.41)),
    "rtx3090": Card(Gpu(86, 82, 99 << 10, True), Rates(35.6, 35.6, 71, 936, 1.70)),
    "rtx4090": Card(Gpu(89, 128, 99 << 10, True), Rates(82.6, 82.6, 165.2, 1008, 2.52)),
    "l4": Card(Gpu(89, 58, 99 << 10), Rates(30.3, 60, 121, 300, 2.04)),
    "rtx5090": Card(Gpu(120, 170, 99 << 10, True), Rates(104.8, 104.8, 209.5, 1792, 2.41)),
}


def published(gpu: Gpu) -> Card:
    """With what the listed card of the nearest architecture achieves, scaled by the number of multiprocessors."""
    listed = min(CARDS.values(), key=lambda card: (card.gpu != gpu, abs(card.gpu.architecture - gpu.architecture)))
    *products, gigabytes = (rate * gpu.multiprocessors / listed.gpu.multiprocessors for rate in listed.rates[:-1])
    float32, tf32, half = (rate * _LIBRARY_SHARE for rate in products)
    return Card(gpu, Rates(float32, tf32, half, (gpu.gigabytes or gigabytes) * _COPY_SHARE, listed.rates.gigahertz))
