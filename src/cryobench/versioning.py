"""Data versioning. No other module imports DVC."""

import logging
import os
from pathlib import Path

from cryobench.errors import CryobenchError


def init_project(folder: Path) -> None:
    """Make `folder` a DVC project unless it is one, with git if it lies in a checkout."""
    if (folder / ".dvc").is_dir():
        return
    os.environ.setdefault("DVC_NO_ANALYTICS", "1")
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.WARNING)
    folder = folder.resolve()
    checkout = next((p for p in (folder, *folder.parents) if (p / ".git").exists()), None)
    try:
        repo = Repo.init(
            str(folder), no_scm=checkout is None, subdir=checkout not in (None, folder)
        )
        with repo, repo.config.edit() as config:
            config["core"].update(analytics=False, check_update=False)
    except DvcException as error:
        raise CryobenchError(f"DVC cannot make a project in {folder}: {error}") from error
