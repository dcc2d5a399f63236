"""Make the demo's data again, as the objects of a DVC remote or cache.

`python -m cryobench.integrations.versioning.demo FOLDER` fills that remote, and fails unless the
result is exactly what data.dvc in the working folder pins.
"""

import shutil
import sys
import tempfile
from pathlib import Path

from cryobench.datasets.pin import pinned_md5
from cryobench.datasets.synthetic import write_demo_data
from cryobench.integrations.versioning.pins import using_dvc


def regenerate(objects: Path, only_if: str | None) -> str | None:
    """Return the data's pin. The objects are copied only if that is the one wanted."""
    with tempfile.TemporaryDirectory() as folder, using_dvc("hash the demo's data"):
        from dvc.repo import Repo

        scratch = Path(folder).resolve()
        write_demo_data(scratch / "data")
        (scratch / ".dvc").mkdir()
        with Repo(
            str(scratch), config={"core": {"no_scm": True, "site_cache_dir": folder}}
        ) as repo:
            repo.add(str(scratch / "data"))
        md5 = pinned_md5(scratch)
        if md5 == only_if:
            source = scratch / ".dvc" / "cache" / "files"
            shutil.copytree(source, objects / "files", copy_function=_copy_new, dirs_exist_ok=True)
    return md5


def _copy_new(source: str, target: str) -> None:
    # Objects are read-only, and named by their content.
    if not Path(target).exists():
        shutil.copy(source, target)


if __name__ == "__main__":
    pinned = pinned_md5(Path())
    if (made := regenerate(Path(sys.argv[1]), only_if=pinned)) != pinned:
        sys.exit(f"the demo's data hashes to {made}, but data.dvc pins {pinned}")
    print(f"{sys.argv[1]} holds the data that data.dvc pins ({pinned}). Now run `dvc pull`.")
