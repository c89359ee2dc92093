"""Finds the loops that Dynamo has unrolled, and rolls each into a scan."""
