"""Checks each replacement against the nodes that it replaces, on real inputs."""
