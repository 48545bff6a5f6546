"""Inputs for a model: the user's arrays and images, and generated ones for the rest."""
