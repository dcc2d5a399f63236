"""Which data a study's folder has pinned. Reading that needs no DVC."""

from pathlib import Path

from cryobench.config.loading import parse_yaml
from cryobench.core.errors import DataError, SettingsError

PIN_FILE = "data.dvc"


def pinned_md5(root: Path) -> str | None:
    if not (root / PIN_FILE).exists():
        return None
    try:
        [output] = parse_yaml((root / PIN_FILE).read_text("utf-8"), PIN_FILE)["outs"]
        if output["path"] == "data" and output["hash"] == "md5" and output["md5"].endswith(".dir"):
            return output["md5"]
    except (SettingsError, KeyError, TypeError, ValueError):
        pass
    raise DataError(
        f"{root / PIN_FILE} is not DVC 3's pin of the folder data/. Restore it from git"
    )
