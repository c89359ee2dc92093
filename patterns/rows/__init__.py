"""The code generator for row programs, and the ops that run them. `linear`, `vae` and `attention` build on it."""
