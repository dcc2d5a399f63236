"""From a chosen model to maps: export, load and predict."""
