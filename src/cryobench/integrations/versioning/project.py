"""Change a study's DVC project: make it, pin a dataset, push."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cryobench.core.errors import DataError
from cryobench.core.progress import log
from cryobench.datasets.manifest import PIN_FILE, pinned_md5
from cryobench.integrations.versioning.pins import Entries, Pin, scratch_repo, under, using_dvc


def _checkout(folder: Path) -> Path | None:
    return next((path for path in (folder, *folder.parents) if (path / ".git").exists()), None)


def init_project(folder: Path) -> None:
    """Make `folder` a DVC project unless it is one, with git if it lies in a checkout."""
    if (folder / ".dvc").is_dir():
        return
    folder = folder.resolve()
    checkout = _checkout(folder)
    with using_dvc(f"make a project in {folder}"):
        from dvc.repo import Repo

        repo = Repo.init(
            str(folder), no_scm=checkout is None, subdir=checkout not in (None, folder)
        )
        with repo, repo.config.edit() as config:
            config["core"].update(analytics=False, check_update=False)


def pin_folders(root: Path, folders: Sequence[str]) -> Entries:
    """Record these folders in data.dvc as they are now. What else it pins stays, present or not."""
    pin, pin_file = Pin.of_project(root), root / PIN_FILE
    before = _entries_to_keep(root, pin) if pin else {}
    replaced = under(before, folders)
    kept = {path: md5 for path, md5 in before.items() if path not in replaced}
    if absent := [path for path in replaced if "data" in folders and not (root / path).exists()]:
        raise DataError(
            f"this dataset's patterns span all of data/, and {absent[0]} is pinned but absent. "
            "Run `dvc pull` first, or move the dataset into a folder of its own"
        )
    original = pin_file.read_bytes() if pin else None

    with using_dvc(f"pin {', '.join(folders)}"), _repo(root) as repo:
        # `dvc add data` would drop every folder that has not been pulled.
        repo.add([str(root / folder) for folder in (folders if pin else ["data"])])
    updated = Pin.of_project(root)
    after = updated.entries() if updated else {}
    if original and not kept.items() <= after.items():
        pin_file.write_bytes(original)
        raise DataError(
            f"DVC would have dropped other datasets from {pin_file}. Run `dvc pull` first"
        )
    if not under(after, folders):
        raise DataError(
            f"DVC pinned no file in {', '.join(folders)}. Is it in .dvcignore, or a link?"
        )
    return under(after, folders)


def _entries_to_keep(root: Path, pin: Pin) -> Entries:
    """Also leaves their list in DVC's cache, from which `dvc add` extends it."""
    if pin.cache is None:
        raise DataError(f"{root} has {PIN_FILE} but is no DVC project. Run `dvc init`")
    try:
        return pin.entries()
    except DataError:
        # A fresh clone of cryobench pins the demo's data, which can be made again.
        if regenerate_demo(pin.cache, only_if=pin.md5) != pin.md5:
            raise
    return pin.entries()


def pull_if_pinned(root: Path, folders: Sequence[str]) -> None:
    """The team's copy is the one that its results came from, and is nearer than the publisher's."""
    pin = Pin.of_project(root)
    if pin and pin.cache and (entries := under(_entries_to_keep(root, pin), folders)):
        pin.fetch(entries, root)


def push(root: Path, entries: Entries) -> str | None:
    """Return the remote's address, or None if there is none."""
    pin = Pin.of_project(root)
    if pin is None or not pin.remote:
        return None
    log.info("pushing to %s", pin.remote["url"])
    with using_dvc(f"push to {pin.remote['url']}", pin.remote), _repo(root) as repo:
        repo.push([str(root / PIN_FILE)])
    if absent := pin.absent_from_remote(entries):
        raise DataError(
            f"{absent[0]} did not reach {pin.remote['url']}. If {PIN_FILE} pins other files that "
            "are neither here nor there, get them and run `dvc push`"
        )
    return pin.remote["url"]


def regenerate_demo(objects: Path, only_if: str | None) -> str | None:
    """Make the demo's data again, and return its pin. If that is the one wanted, its files go to
    `objects`, which is a DVC remote or cache."""
    from cryobench.datasets.synthetic import write_demo_data

    with using_dvc("hash the demo's data"), scratch_repo() as repo:
        scratch = Path(repo.root_dir)
        write_demo_data(scratch / "data")
        repo.add(str(scratch / "data"))
        if (md5 := pinned_md5(scratch)) == only_if:
            source = scratch / ".dvc" / "cache" / "files"
            shutil.copytree(source, objects / "files", copy_function=_copy_new, dirs_exist_ok=True)
    return md5


def _copy_new(source: str, target: str) -> None:
    # Objects are read-only, and named by their content.
    if not Path(target).exists():
        shutil.copy(source, target)


def _repo(root: Path) -> Any:
    from dvc.repo import Repo

    return Repo(str(root), config={} if _checkout(root) else {"core": {"no_scm": True}})
