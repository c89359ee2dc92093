"""Linear layers with the pointwise code after them, alone and in chains."""
