"""Scores of arrays, and the intervals and tests between them. docs/metrics.md defines them."""
