"""Fill a DVC remote with the demo's data: `python scripts/demo_remote.py FOLDER`.

It fails unless that is exactly what data.dvc in the working folder pins.
"""

import sys
from pathlib import Path

from cryobench.datasets.manifest import pinned_md5
from cryobench.integrations.versioning.project import regenerate_demo

if __name__ == "__main__":
    pinned = pinned_md5(Path())
    if (made := regenerate_demo(Path(sys.argv[1]), only_if=pinned)) != pinned:
        sys.exit(f"the demo's data hashes to {made}, but data.dvc pins {pinned}")
    print(f"{sys.argv[1]} holds the data that data.dvc pins ({pinned}). Now run `dvc pull`.")
