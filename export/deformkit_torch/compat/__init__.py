"""Runs and exports models that were written for upstream's operators, unedited."""
