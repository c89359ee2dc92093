"""The trace's tensors in index notation, which is what patterns are matched in."""
