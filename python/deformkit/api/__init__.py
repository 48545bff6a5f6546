"""The commands that span several packages, or need none."""
