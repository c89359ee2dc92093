"""What a GPU achieves, by the rates that NVIDIA publishes for some common cards."""

from typing import NamedTuple

from ..runtime.plan import Gpu

_LIBRARY_SHARE = 0.8  # of a published rate, that cuBLAS reaches
_COPY_SHARE = 0.87
_CACHE_BYTES = 21  # a cycle, between L2 and each multiprocessor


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

    def moving_recent(self, size: float) -> float:
        """The µs for bytes that were just used. L2 has them all if they fill half of it, and none if the whole."""
        cached = max(0.0, min(size, self.gpu.cache_bytes - size))
        from_cache = self.rates.spending(cached / (_CACHE_BYTES * self.gpu.multiprocessors))
        return min(from_cache, self.rates.moving(cached)) + self.rates.moving(size - cached)


CARDS = {
    "h100": Card(Gpu(90, 132, 227 << 10, cache_bytes=50 << 20), Rates(67, 495, 989, 3350, 1.98)),
    "a100": Card(Gpu(80, 108, 163 << 10, cache_bytes=40 << 20), Rates(19.5, 156, 312, 2039, 1.41)),
    "rtx3090": Card(Gpu(86, 82, 99 << 10, True, cache_bytes=6 << 20), Rates(35.6, 35.6, 71, 936, 1.70)),
    "rtx4090": Card(Gpu(89, 128, 99 << 10, True, cache_bytes=72 << 20), Rates(82.6, 82.6, 165.2, 1008, 2.52)),
    "l4": Card(Gpu(89, 58, 99 << 10, cache_bytes=48 << 20), Rates(30.3, 60, 121, 300, 2.04)),
    "rtx5090": Card(Gpu(120, 170, 99 << 10, True, cache_bytes=96 << 20), Rates(104.8, 104.8, 209.5, 1792, 2.41)),
}


def published(gpu: Gpu) -> Card:
    """With what the listed card of the nearest architecture achieves, scaled by the number of multiprocessors."""
    listed = min(CARDS.values(), key=lambda card: (card.gpu != gpu, abs(card.gpu.architecture - gpu.architecture)))
    *products, gigabytes = (rate * gpu.multiprocessors / listed.gpu.multiprocessors for rate in listed.rates[:-1])
    float32, tf32, half = (rate * _LIBRARY_SHARE for rate in products)
    return Card(gpu, Rates(float32, tf32, half, (gpu.gigabytes or gigabytes) * _COPY_SHARE, listed.rates.gigahertz))
