"""Time a model, layer by layer or beside another."""
