"""Which files a new map may replace: only those made from the same scene, and not edited since."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import rasterio
from rasterio.errors import RasterioError

from cryobench.core.errors import DataError
from cryobench.core.hashing import content_key, file_sha256

SCENE, EXTRAS = "SCENE_KEY", "EXTRAS_SHA256"
ADVICE = "Name another folder, or move it away"


class Earlier:
    """What lies at a map's path. Its tags name its scene and the files that were made with it."""

    def __init__(self, path: Path, identity: str) -> None:
        # A key, because maps are shared and a path may say more than its owner would.
        self._path, self._scene = path, content_key(identity)
        self._tags: dict[str, str] = {}
        with suppress(RasterioError), rasterio.open(path) as file:
            self._tags = file.tags()
        self._extras = json.loads(self._tags.get(EXTRAS, "{}"))

    def check(self, extras: Iterable[str]) -> None:
        if self._path.exists() and self._tags.get(SCENE) != self._scene:
            kind = "the map of another file" if SCENE in self._tags else "not a map by cryobench"
            raise DataError(f"{self._path} exists, and is {kind}. {ADVICE}")
        for path in map(self._path.with_name, extras):
            if path.exists() and file_sha256(path) != self._extras.get(path.name):
                raise DataError(f"{path} was edited, or was not made with this map. {ADVICE}")

    def tags(self, extras: Iterable[Path]) -> dict[str, str]:
        """For the new map."""
        hashes = self._extras | {path.name: file_sha256(path) for path in extras}
        return {SCENE: self._scene, EXTRAS: json.dumps(hashes)}
