"""Tools that say what happened to a model, and check that it is right."""
