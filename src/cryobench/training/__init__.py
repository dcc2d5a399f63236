"""The training loop: its batches, its checkpoints, and the record that it leaves."""
