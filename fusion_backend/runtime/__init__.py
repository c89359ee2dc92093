"""Compiles, caches and launches the kernels behind fused ops."""
