"""Finds matches by letting a pattern take the terms apart itself."""
