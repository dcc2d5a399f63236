"""The files that belong to an image by name: its mask, its other bands, its cloud mask."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cryobench.config.datasets import has_stem
from cryobench.core.errors import DataError
from cryobench.datasets.imagery import ImageMatch
from cryobench.datasets.patterns import Match


class Partners:
    """The files of one pattern, to be looked up for each image."""

    def __init__(self, pattern: str, found: Sequence[Match | ImageMatch], noun: str) -> None:
        self.pattern, self.noun = pattern, noun
        self._by_name: dict[tuple[str | None, str | None], list[Path]] = defaultdict(list)
        for split, stem, path in dict.fromkeys((m.split, m.stem, m.path) for m in found):
            self._by_name[split, stem].append(path)

    def candidates(self, image: ImageMatch) -> list[Path]:
        split = image.split if "{split}" in self.pattern else None
        names = image.names if has_stem(self.pattern) else (None,)
        return next(filter(None, (self._by_name.get((split, name)) for name in names)), [])

    def of(self, image: ImageMatch) -> Path:
        found = self.candidates(image)
        if not found:
            expected = re.sub(r"\*|\{stem\}", lambda _: image.name, self.pattern)
            expected = expected.replace("{split}", image.split or "")
            raise DataError(
                f"{image} has no {self.noun} at {expected}. Add it, or move the image away"
            )
        if len(found) > 1:
            raise DataError(f"{image} has two {self.noun}s, {found[0]} and {found[1]}; keep one")
        if found[0] == image.path:
            raise DataError(f"{image} is its own {self.noun}: the patterns must differ")
        return found[0]
