"""Run a model over pixels: devices, standardised inputs and sliding windows."""
