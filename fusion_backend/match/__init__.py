"""Matches of any kind: choosing among them, splicing them in, and checking the result."""
