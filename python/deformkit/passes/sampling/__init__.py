"""Recognise sampling that is written in standard nodes."""
