"""Files of the ground: reading rasters and vectors, and their true lengths and areas."""
