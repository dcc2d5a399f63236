"""Lay out a new study, or the demo's."""

from importlib.resources import files
from pathlib import Path

from cryobench.core.errors import SettingsError
from cryobench.core.progress import log
from cryobench.integrations.versioning.project import init_project
from cryobench.storage.folder import FolderStore


def template(name: str) -> bytes:
    return (files("cryobench") / "templates" / name).read_bytes()


def new_study(folder: Path) -> Path:
    params = folder / "params.yaml"
    if params.exists():
        raise SettingsError(f"{params} exists already, and is left as it is. Name another folder")
    FolderStore(folder).write_bytes(params.name, template("params.yaml"))
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("/runs/\n/wandb/\n")
    init_project(folder)
    return params


def demo_study(store: Path) -> Path:
    """Settings and synthetic scenes in a folder of the store. Edits made there are kept."""
    from cryobench.datasets.synthetic import write_demo_data

    folder = store / "demo"
    params = folder / "params.yaml"
    if not params.exists():
        log.info("generating synthetic scenes in %s", folder / "data")
        write_demo_data(folder / "data")
        # Last, so that an interrupted generation is done again.
        FolderStore(folder).write_bytes(params.name, template("demo.yaml"))
    return params
