"""Finds regions of a graph in which rows do not meet, and writes each as a row program."""
