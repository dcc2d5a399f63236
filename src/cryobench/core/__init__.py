"""What every layer needs: errors, hashing, progress, bands, boxes and label codes."""
