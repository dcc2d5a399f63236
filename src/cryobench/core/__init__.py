"""What every layer needs: errors, diagnostics, hashing, progress, bands, boxes and labels."""

__version__ = "0.2.0"
