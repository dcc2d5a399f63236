"""Datasets: their declarations, their files, and the manifest and patches made from them."""
