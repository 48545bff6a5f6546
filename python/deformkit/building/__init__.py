"""Convert a model with the passes, guard the result, and make a file, a session or an engine of it."""
