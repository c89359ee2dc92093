"""Free pointwise expressions: their text form, their derivatives, and their CUDA code."""
