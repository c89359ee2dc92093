"""The hardware's units, and arithmetic on sizes."""

WARP = 32
FRAGMENT = 16  # the rows and the columns of a product's smallest tile
RESERVED_BYTES = 1024  # of shared memory, which CUDA takes for each thread block


def typical_rows(rows: int) -> int:
    """The number of rows that kernels are tuned for where the real one is dynamic. Three then serve all."""
    return 128 if rows < 512 else 2048 if rows < 8192 else 32768


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def batches(count: int, size: int) -> list[range]:
    """The numbers below `count`, so many at a time."""
    return [range(first, min(first + size, count)) for first in range(0, count, size)]


def fragments_in(size: int) -> int:
    return ceil_div(size, FRAGMENT)


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
