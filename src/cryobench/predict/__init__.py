"""From an exported model and a scene to a map. Nothing here knows of studies."""
