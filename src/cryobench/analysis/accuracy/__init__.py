"""From a map to areas with an interval: random points, their true classes, and the estimate."""
