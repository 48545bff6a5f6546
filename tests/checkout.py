"""Where the tests find the samples and the native sources."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
