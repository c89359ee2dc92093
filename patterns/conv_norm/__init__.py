"""Norms, activations and pools after a convolution."""
