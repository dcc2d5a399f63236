"""Data versioning with DVC. Nothing outside this package imports it, and only when it is used."""
