"""What a run ends with on a terminal."""

import re


def test_one_table_has_the_best_models_and_the_chosen_one(finished):
    lines, rows = finished.command("aggregate").out.splitlines(), finished.table()
    assert len(lines) <= 22
    prose = "\n".join(line for line in lines if not re.search("cryobench |Report: ", line))
    assert not re.search("cell|shard|protocol|timm:|finetune|lr_search", prose)
    assert (prose.count("Test mIoU ("), prose.count("model (5 of 7)")) == (1, 1)

    shown = [float(re.search(r"([\d.]+) *$", line)[1]) for line in lines[4:9]]
    scores = {(row["encoder"], row["training"]): float(row["miou"]) for row in rows}
    chosen = max(rows, key=lambda row: float(row["val_miou"]))
    assert shown == sorted(shown, reverse=True)
    assert shown[0] == round(max(scores.values()), 1)
    assert round(float(chosen["miou"]), 1) in shown
    # Every mark has its reason below, and the usual cautions are named.
    assert ("†" in "".join(lines[4:9])) == any(line.startswith("† ") for line in lines)
    assert "more cautions: few places, thin validation and one seed." in prose
