from cryobench.inference.windows import ensemble_of as together  # noqa: F401
