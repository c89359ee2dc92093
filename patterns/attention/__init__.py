"""Attention over a few tokens, the residual norms, and the encoder layers around them."""
