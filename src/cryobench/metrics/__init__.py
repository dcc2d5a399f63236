"""Scores, computed from integer counts."""
