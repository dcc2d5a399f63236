"""Labels from shapes: georeferenced outlines, and what drawing tools save."""
