"""Polygon files of any format: read them, filter them and place them on a grid."""
