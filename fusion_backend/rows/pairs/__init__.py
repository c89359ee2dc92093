"""Finds the pairwise products of each sample's vectors, with the lookups that give those. docs/pairs.md has more."""
