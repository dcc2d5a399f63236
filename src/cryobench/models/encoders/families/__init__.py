"""The networks: for each encoder a `build` and, if it is pretrained, a `convert`."""
