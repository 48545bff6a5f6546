"""What the other packages share: arguments, tensor specs, model calls and the report."""
