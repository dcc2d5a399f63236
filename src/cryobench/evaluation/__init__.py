"""Test the chosen models, measure their masks by each metric, and say where each cell stands."""
