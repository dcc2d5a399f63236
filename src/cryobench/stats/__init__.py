"""Intervals and tests for differences between models. docs/metrics.md defines them."""
