"""Free pointwise expressions: their text form, their derivatives, and their CUDA code."""

from . import gradients  # noqa: F401  (it registers its functions)
