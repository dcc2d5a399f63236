import ast
from pathlib import Path

import cryobench
from cryobench.storage.migrations import CHECKS_WITHOUT_CHECKSUM, MIGRATIONS, up_to_date

SOURCE = Path(cryobench.__file__).parent


def test_each_migration_names_one_record_so_that_a_rename_cannot_switch_it_off():
    records = [
        node.name
        for path in SOURCE.rglob("*.py")
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.ClassDef) and "Record" in map(ast.unparse, node.bases)
    ]
    names = [*MIGRATIONS, *CHECKS_WITHOUT_CHECKSUM]
    assert {name: records.count(name) for name in names} == dict.fromkeys(names, 1)


def test_a_model_of_the_first_release_is_brought_up_to_date_once():
    def stored():
        bias = {"classes": {"land": [-1, None, None], "lake": [9, 2, 16]}, "measured_on": "test"}
        warnings = ["with seed 1, predicts one class everywhere", "its data has changed"]
        return {"classes": ["land", "lake"], "front": None, "area_bias": bias, "warnings": warnings}

    model = up_to_date("ModelRecord", stored())
    assert model["unfit"] == ["with seed 1, it predicts one class everywhere"]
    assert model["warnings"] == ["its data has changed"]
    assert model["area_bias"]["classes"] == {"lake": [9, 2, 16]}
    assert model["area_bias"]["background"] == ["land"]
    assert up_to_date("ModelRecord", up_to_date("ModelRecord", stored())) == model
