"""Inputs for a model: the user's own arrays and images."""
