"""Checks each replacement, and then the whole compiled graph, against the model's own code on real inputs."""
