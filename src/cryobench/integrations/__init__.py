"""DVC and Weights & Biases. No other layer imports either."""
