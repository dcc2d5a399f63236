"""Encoders: declarations that load no torch, and the models that they point to."""
