"""From a folder of dated maps to areas and fronts through time."""
