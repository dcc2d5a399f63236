"""Places on the ground: true sizes, maps and vectors."""
