"""Planar flows: the pattern, its ops and their launch plans."""
