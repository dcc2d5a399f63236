"""Training and inference: everything between the patch store and a model's counts."""
