"""Finds matches by fitting a formula to terms."""
