"""One module for each family: `build` and, if it is pretrained, `convert`."""
