"""Heads: from an encoder's feature maps to class logits."""
