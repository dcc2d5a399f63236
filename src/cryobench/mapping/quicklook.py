"""A small picture of a scene beside its map."""

import warnings
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from cryobench.core.bands import in_words
from cryobench.experiment.exports import ModelRecord
from cryobench.mapping.survey import Thumbnail
from cryobench.render.colours import NOT_SCORED, class_colours, palette
from cryobench.render.pictures import shown_bands, stretched


def write_quicklook(thumbnail: Thumbnail, model: ModelRecord, title: str, path: Path) -> None:
    bands, classes = shown_bands(model.meanings), len(model.classes)
    image = stretched(thumbnail.pixels, bands)
    tinted = 0.65 * palette(classes)[thumbnail.classes] + 0.35 * image.mean(axis=2, keepdims=True)
    shape = np.clip(image.shape[0] / image.shape[1], 0.25, 1.5)
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((12, 1 + 6 * shape), layout="constrained")
        captions = f"{title} ({', '.join(in_words(model.meanings[band]) for band in bands)})", "map"
        for axes, picture, caption in zip(
            figure.subplots(1, 2), (image, tinted), captions, strict=True
        ):
            axes.imshow(picture.astype(np.uint8))
            axes.set_title(caption)
            axes.set_axis_off()
        keys = [Patch(color=colour) for colour in (*class_colours(classes), NOT_SCORED)]
        names = [*model.classes, "not observed"]
        figure.legend(keys, names, loc="outside lower center", ncols=6, frameon=False)
        figure.savefig(path, dpi=130)
