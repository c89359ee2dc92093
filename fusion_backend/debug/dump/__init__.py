"""Writes what happened to each graph to a folder, with one page that shows it all."""
