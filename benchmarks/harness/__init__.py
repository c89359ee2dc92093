"""Measures suites, keeps their results, and turns those into the tables of the docs."""
