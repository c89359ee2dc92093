"""What the families add to `Config`."""

from collections.abc import Iterable
from typing import ClassVar

from fusion_backend.pattern import Config, Launch, Work

_NO_WORK = Work()


def indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


class FamilyConfig(Config):
    """A family's subclass has a method for each struct that its kernels take."""

    family: ClassVar[str]

    def launch(
        self, name: str, grid: int | tuple[int, ...], threads: int, shared_bytes: int = 0, work: Work = _NO_WORK
    ) -> Launch:
        """That of the kernel `<family>_<name>`, in the file `<family>/<name>.cu`."""
        kernel = self.kernel(f"{self.family}/{name}.cu", f"{self.family}_{name}")
        return Launch(kernel, grid if isinstance(grid, tuple) else (grid,), threads, self.arguments, shared_bytes, work)
