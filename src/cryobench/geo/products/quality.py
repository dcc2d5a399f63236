"""What the publishers' quality bands say of each pixel."""

from collections.abc import Sequence

import numpy as np

QA_PIXEL_FILL = 1
QA_PIXEL_BITS = {"dilated": 1, "cirrus": 2, "cloud": 3, "shadow": 4, "snow": 5}
SCL_FILL, SCL_DEFECTIVE = 0, 1
SCL_CLASSES = {"shadow": (3,), "cloud": (8, 9), "cirrus": (10,), "snow": (11,)}
MSK_CLASSI_BANDS = ("cloud", "cirrus", "snow")


def flagged(kind: str, values: np.ndarray, flags: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """From the band's (bands, height, width): where it marks fill, and where one of `flags`."""
    first = np.nan_to_num(values[0]).astype(np.uint16)
    if kind == "QA_PIXEL":
        bits = sum(1 << QA_PIXEL_BITS[flag] for flag in flags)
        return first & QA_PIXEL_FILL > 0, first & bits > 0
    if kind == "SCL":
        classes = [SCL_DEFECTIVE, *(n for flag in flags for n in SCL_CLASSES.get(flag, ()))]
        return first == SCL_FILL, np.isin(first, classes)
    chosen = [n for n, name in enumerate(MSK_CLASSI_BANDS[: len(values)]) if name in flags]
    return np.zeros(first.shape, bool), (values[chosen] != 0).any(axis=0)
