"""Decide whether two runs of a model agree, with near ties settled alike."""
