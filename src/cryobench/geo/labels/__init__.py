"""Labels from outlines and from drawing tools. Raster masks are in `reading.masks`."""
