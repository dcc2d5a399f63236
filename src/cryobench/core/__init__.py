"""What every layer needs: errors, hashing, progress, bands, boxes and label codes."""

__version__ = "0.2.0"
