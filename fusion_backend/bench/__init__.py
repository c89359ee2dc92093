"""The reference models, and the benchmark and demo that run them."""
