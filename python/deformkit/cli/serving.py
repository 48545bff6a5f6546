"""The commands that serve a model from Triton."""
