"""Readers for images, masks and polygons, as people really save them."""
