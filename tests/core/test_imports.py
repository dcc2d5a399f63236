"""Importing the package changes nothing in the process. What its libraries do is their affair."""

import ast
import json
import logging
import os
import re
import subprocess
import sys
import warnings
from importlib import import_module
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "src" / "cryobench"


def state(gdal_options):
    import matplotlib
    import numpy
    import PIL.Image
    import pyogrio
    import rasterio.env
    import torch

    root = logging.getLogger()
    found = {
        "warnings filter": warnings.filters,
        "environment": os.environ.items(),
        "rasterio's GDAL": [(key, rasterio.env.get_gdal_config(key)) for key in gdal_options],
        "pyogrio's GDAL": [(key, pyogrio.get_gdal_config_option(key)) for key in gdal_options],
        "PIL's limit": [PIL.Image.MAX_IMAGE_PIXELS],
        "root logger": [root.level, *root.handlers],
        "matplotlib": dict.items(matplotlib.rcParams),
        "numpy": numpy.geterr().items(),
        "torch": [torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()],
        "path": sys.path,
    }
    return {f"{kind}: {entry}" for kind, entries in found.items() for entry in entries}


def changes_by_module():
    sources = {path: path.read_text("utf-8") for path in sorted(PACKAGE.rglob("*.py"))}
    # GDAL cannot list its options, so these are all that the source names.
    options = set(re.findall(r"\b(?:GDAL|CPL|OGR|VSI|PROJ)_\w+", "".join(sources.values())))
    for node in (node for text in sources.values() for node in ast.parse(text).body):
        if isinstance(node, ast.Import | ast.ImportFrom) and "cryobench" not in ast.unparse(node):
            exec(ast.unparse(node), {})
    changes, before = {}, state(options)
    for path in sources:
        name = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        if not name.endswith("__main__"):
            import_module(name.removesuffix(".__init__"))
            if (after := state(options)) != before:
                changes[name], before = sorted(after ^ before), after
    return changes


@pytest.mark.large
def test_importing_every_module_changes_nothing():
    outcome = subprocess.run([sys.executable, __file__], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stderr
    assert json.loads(outcome.stdout) == {}


if __name__ == "__main__":
    print(json.dumps(changes_by_module()))
