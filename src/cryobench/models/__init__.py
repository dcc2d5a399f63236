"""Models: an encoder, a head, and which of the two is trained."""
