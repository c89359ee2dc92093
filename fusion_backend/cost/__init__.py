"""Whether a match pays."""
