"""Finds matches by following whole calls, each on the result of the one before."""
