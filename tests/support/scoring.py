"""A tiny study as far as its scores, for the tests that read no report."""


def evaluate(study):
    for stage in ("ingest", "patch", "train", "evaluate"):
        study.command(stage)
