"""A mirror of the store in Weights & Biases. It is written from the store and never read back."""
