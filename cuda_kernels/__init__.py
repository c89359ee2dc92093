"""CUDA and C++ sources, read as package data."""
