"""The parts of `deformkit check`."""
