"""Test the chosen models, score their masks, and say where each cell stands."""
