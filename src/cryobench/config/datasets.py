"""The `datasets:` block: a user's own images and labels."""

import re
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    TypeAdapter,
    field_validator,
    model_validator,
)

from cryobench.config.values import Integer, Number, Rate, Section, Seed, Several, Text, as_list
from cryobench.core.bands import canonical, parse_flags
from cryobench.core.errors import unknown
from cryobench.core.formulas import Formula, parse_formula
from cryobench.core.labels import COLOUR, TRANSPARENT

# Class indices are stored in a byte, whose two highest values mark pixels that are not scored.
MOST_CLASSES = 254
MOST_FOLDS = 100
LONGEST_RANGE = 2**16


def mask_code(value: int | str) -> int:
    if isinstance(value, int):
        return value
    if value == "transparent":
        return TRANSPARENT
    red, green, blue = bytes.fromhex(value[1:])
    return red if red == green == blue else COLOUR + int(value[1:], 16)


def _mask_value(value: Any) -> int | str:
    if isinstance(value, str) and re.fullmatch(r"#[0-9a-fA-F]{6}|transparent", value):
        return value.lower()
    if re.fullmatch(r"-?\d+(\.0*)?", str(value)):
        return int(float(value))
    raise ValueError(
        "a mask value is a whole number, a range such as 128-255, a colour in quotes such as "
        f'"#ff0000", or transparent; found {"nothing" if value is None else repr(value)}'
    )


def _with_ranges_spelt_out(values: Any) -> list[Any]:
    found: list[Any] = []
    for value in as_list(values):
        if not (
            ends := re.fullmatch(r"(\d{1,18}) *(?:-|–|\.\.|to) *(\d{1,18})", str(value).strip())
        ):
            found.append(value)
        elif 0 <= int(ends[2]) - int(ends[1]) < LONGEST_RANGE:
            found += range(int(ends[1]), int(ends[2]) + 1)
        else:
            raise ValueError(
                f"the range {value} must run upwards, over at most {LONGEST_RANGE:,} values"
            )
    return found


def _formulas(given: Any) -> list[str]:
    """Each as text, with any name before an equals sign."""
    entries = [
        entry
        for one in as_list(given or ())
        for entry in (map("{0[0]}={0[1]}".format, one.items()) if isinstance(one, dict) else [one])
    ]
    # In brackets, YAML parts nd(a, b) at its comma.
    texts = re.findall(r"(?:[^,(]|\([^)]*\)?)+", ",".join(map(str, entries)))
    for text in texts:
        _formula(text)
    return texts


def _formula(text: str) -> Formula:
    name, _, formula = text.rpartition("=")
    return parse_formula(formula, name.strip())


def _pattern(pattern: str) -> str:
    pattern = pattern.replace("\\", "/")
    if pattern.count("*") + pattern.count("{stem}") > 1 and "*" in pattern:
        raise ValueError(
            f"'{pattern}' may hold only one *, which stands for the name that pairs an image "
            "with its mask, as in data/lakes/images/*.tif"
        )
    for name in re.findall(r"\{(\w+)\}", pattern):
        if name not in ("split", "stem", "band"):
            raise ValueError(unknown("placeholder", name, ["split", "stem", "band"]))
    return pattern


def has_stem(pattern: str) -> bool:
    return "*" in pattern or "{stem}" in pattern


MaskValues = Annotated[
    tuple[Annotated[int | str, BeforeValidator(_mask_value)], ...],
    BeforeValidator(_with_ranges_spelt_out),
]
Numbers = Annotated[tuple[Number, ...], BeforeValidator(as_list)]
Pattern = Annotated[Text, AfterValidator(_pattern)]


class SplitSettings(Section):
    seed: Seed = 0
    """Decides the random cut."""
    val: Several[Text] | None = None
    """The groups to validate on, if you choose them yourself."""
    test: Several[Text] | None = None
    """The groups to test on, as in `[Jorum]`."""
    folds: Annotated[Integer, Field(ge=2, le=MOST_FOLDS)] | None = None
    """Cross-validate with this many folds, from 2 to 100. All labels are pooled and cut anew."""
    gap: Annotated[Integer, Field(ge=0)] | None = None
    """For folds of a lone scene: a fold uses no label within this many pixels of its test blocks.
    If unset it is 64, or a quarter of a block if that is less."""
    by: Literal["place", "date"] = "place"
    """`date` holds out the latest dates. That is also done if there are too few places."""

    @model_validator(mode="after")
    def _folds_alone(self) -> Self:
        if self.folds and (self.val or self.test):
            raise ValueError("folds test every group in turn, so remove `val` and `test`")
        if self.by == "date" and (self.val or self.test):
            raise ValueError("`by: date` holds out the latest dates, so remove `val` and `test`")
        if self.gap is not None and not self.folds:
            raise ValueError("a gap lies between folds, so set `folds` too")
        return self

    @model_validator(mode="after")
    def _no_group_in_both(self) -> Self:
        if both := set(self.val or ()) & set(self.test or ()):
            raise ValueError(f"{', '.join(sorted(both))} is named for both val and test")
        return self


class BuiltInSettings(Section):
    """A built-in dataset, cut in another way."""

    split: SplitSettings

    @model_validator(mode="after")
    def _by_place(self) -> Self:
        if self.split.by == "date":
            raise ValueError("`split.by` is for a dataset of your own")
        return self


class FrontSettings(Section):
    ice: Text
    """The class on the glacier's side."""
    water: Text
    """The class on the other side."""


class CiteSettings(Section):
    """The sources that a paper's methods cite, each as "Authors (year). Title. Address"."""

    imagery: Several[Text] = ()
    """The source of the images, or a list of them."""
    labels: Several[Text] = ()
    """The source of the labels, or a list of them."""


def _expression(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"'{text}' is not a regular expression: {error}") from error
    return text


Expression = Annotated[Text, AfterValidator(_expression)]


def _one_or_named(given: Any) -> Any:
    """Chosen here, so that an error is that of one form and not of both."""
    form: Any = dict[Text, Several[Expression]] if isinstance(given, dict) else Expression | None
    return TypeAdapter(form).validate_python(given)


class FolderSettings(Section):
    images: Several[Pattern]
    """The image files, products or arrays. The path may hold one `*`, and with none it names a
    single scene. `{split}` is optional, and matches `train`, `val` or `test` (also `training`,
    `valid`, `validation` and `testing`). If each band is a file of its own, give a list of paths,
    or write `{band}` where the band's name stands."""
    # A lone pattern is written as text, because that names its manifest in a store.
    masks: Annotated[Several[Pattern], PlainSerializer(lambda own: own if own[1:] else own[0])]
    """The labels: a file for each `{stem}`, or one file for all the images. They may be raster
    masks, shapes from a GIS, LabelMe files or a COCO file. In a list, later files correct earlier
    ones. See docs/labels.md."""
    bands: Several[Text]
    """The image's bands, in the file's order. If the files name all of them, they are found by name
    instead."""
    classes: dict[Text, MaskValues]
    """Each class, with its value or values in the masks: numbers, ranges such as `128-255`, colours
    such as `"#ff0000"`, or `transparent`. Include the background. Maps number the classes in this
    order, from 0."""
    layers: dict[Text, Pattern] = Field(default_factory=dict)
    """Further rasters on any grid, by name: `{elevation: data/dem.tif}`."""
    derive: Annotated[tuple[str, ...], BeforeValidator(_formulas)] = ()
    """Bands to work out from the others: `ndwi`, `mndwi`, `ndsi`, `ndvi`, `slope`, `decibels`, or a
    ratio or normalised difference such as `{ice: red / swir1}`."""
    omit: Annotated[tuple[Text, ...], BeforeValidator(as_list)] = ()
    """Those of `bands` and `layers` that are read, but not given to the model."""
    ignore: MaskValues = ()
    """Mask values that are neither trained on nor scored. A value that is in neither `classes` nor
    `ignore` is an error."""
    scene: Expression | None = None
    """For chips that were cut from larger scenes: a regular expression that picks the scene's name
    out of a stem. Intervals then never count two chips of one scene as independent."""
    group: Annotated[str | dict[str, tuple[str, ...]] | None, BeforeValidator(_one_or_named)] = None
    """A regular expression that picks out what must stay within one split, such as a glacier.
    Intervals resample whole groups. If unset, each scene is a group. If the stems do not say, list
    them, or expressions that match them whole: `{khumbu: [t151, t155], east: "t16."}`."""
    tags: dict[Text, Expression] = Field(default_factory=dict)
    """Regular expressions that pick out names by which the scores are broken down. `{sensor:
    "_(S[12])_"}` gives a score for S1 and one for S2."""
    pixel_size: Rate | None = None
    """In metres, for scores in metres and km2. Georeferenced files need none."""
    lakes: Text | None = None
    """The class whose separate pieces are counted by size. If unset, one called `lake` or
    `pond`."""
    front: FrontSettings | None = None
    """The two classes that meet at a calving front, if they are not `glacier` and `ocean`."""
    split: SplitSettings = Field(default_factory=SplitSettings)
    """How the splits that the folders lack are cut from the training data."""
    nodata: Numbers | None = None
    """Values that mean no data, where the files do not say so themselves. `[]` takes every value
    that has no tag for data, black margins too."""
    scale: Numbers | None = None
    """Each pixel becomes value x scale + offset. Give one number, or one for each band. It replaces
    any that the files declare."""
    offset: Numbers | None = None
    """Added after `scale`, and given in the same way."""
    clouds: Annotated[tuple[str, ...] | None, BeforeValidator(parse_flags)] = None
    """The flags that hide a product's pixels: any of `cloud`, `dilated`, `cirrus`, `shadow` and
    `snow`, or `none`. If unset, all but `snow`. See docs/products.md."""
    cloud_masks: Pattern | None = None
    """Cloud masks of your own, with 0 where a scene is clear: `"clouds/{stem}.tif"`."""
    ranges: dict[Text, tuple[Number, Number]] = Field(default_factory=dict)
    """What a band's values should lie in, such as `{B4: [0, 1]}`. The audit warns if they do
    not."""
    palette: Literal["index", "colour"] | None = None
    """`index` or `colour`: which of the two `classes` lists for a mask with a palette, where that
    is not clear."""
    layer: Text | None = None
    """The layer of shapes to read, if the file of labels has several."""
    field: Text | None = None
    """The attribute that holds each shape's class, as its name or its value. If unset, every
    polygon is of the last class."""
    outside: Text | None = None
    """The class of the ground outside all polygons, or `ignore`. If unset, it is the first
    class."""
    where: Text | None = None
    """A filter in OGR SQL. The polygons that fail it count as outside."""
    labelled: Pattern | None = None
    """Where the outlines are complete: a file of polygons, or `all`."""
    band_map: dict[Text, Text] = Field(default_factory=dict)
    """Which of your bands stands in for each of an encoder's: `{B4: HH, B3: HV, B2: HH}`."""
    wavelengths: dict[Text, Annotated[Number, Field(gt=0, lt=100)]] = Field(default_factory=dict)
    """In micrometres, for bands that the encoder DOFA does not know: `{pan: 0.59}`."""
    # Unset, it is in no dump, since a study that has no file is known by the hash of one.
    cite: CiteSettings | None = Field(None, exclude_if=lambda own: own is None)
    """The sources that the report's methods cite. `Authors (year). Title` is cited as "Authors,
    year"."""

    @property
    def image_patterns(self) -> list[str]:
        """One for each file of a scene."""
        return [
            pattern.replace("{band}", band)
            for pattern in self.images
            for band in (self.bands if "{band}" in pattern else [""])
        ]

    @property
    def labelled_pattern(self) -> str | None:
        return None if (self.labelled or "").lower() == "all" else self.labelled

    @property
    def formulas(self) -> list[Formula]:
        return list(map(_formula, self.derive))

    @property
    def omitted(self) -> tuple[str, ...]:
        wanted = {*map(canonical, self.omit)}
        return tuple(band for band in (*self.bands, *self.layers) if canonical(band) in wanted)

    def model_bands(self, names: Sequence[str] = ()) -> tuple[str, ...]:
        """Those that a model gets. Any `names` stand in for those of `bands`."""
        pairs = zip(
            (*self.bands, *self.layers), (*(names or self.bands), *self.layers), strict=True
        )
        derived = (formula.name for formula in self.formulas if formula.kind != "decibels")
        return *(name for band, name in pairs if band not in self.omitted), *derived

    @field_validator("bands")
    @classmethod
    def _distinct_bands(cls, bands: tuple[str, ...]) -> tuple[str, ...]:
        seen: dict[str, str] = {}
        for band in bands:
            if "," in band:
                raise ValueError(f"put a list in brackets: [{band}]")
            if seen.setdefault(canonical(band), band) != band:
                raise ValueError(f"{seen[canonical(band)]} and {band} name the same band")
        return bands

    @field_validator("classes", mode="before")
    @classmethod
    def _names_then_values(cls, classes: Any) -> Any:
        if isinstance(classes, list):
            raise ValueError("give each class its value in the mask files: {ice: 0, lake: 255}")
        if isinstance(classes, dict) and classes and all(isinstance(k, int) for k in classes):
            raise ValueError("write the name first, then its value: {ice: 0, lake: 255}")
        return classes

    @model_validator(mode="after")
    def _known_classes(self) -> Self:
        named = {"lakes": self.lakes} | {f"front.{key}": name for key, name in self.front or ()}
        for key, name in named.items():
            if name not in (None, *self.classes):
                raise ValueError(f"{key}: {unknown('name', name, self.classes)}")
        if self.front and self.front.ice == self.front.water:
            raise ValueError("front: ice and water must be two classes")
        return self

    @model_validator(mode="after")
    def _consistent_classes(self) -> Self:
        if not 2 <= len(self.classes) <= MOST_CLASSES:
            raise ValueError(
                f"classes must name 2 to {MOST_CLASSES} classes, the background among them"
            )
        meaning = dict.fromkeys(map(mask_code, self.ignore), "ignore")
        for name, values in self.classes.items():
            if not values:
                raise ValueError(f"class {name} has no value")
            for value in values:
                if other := meaning.get(mask_code(value)):
                    hint = '. Write a colour as "#rrggbb"' if len(values) == 3 else ""
                    raise ValueError(f"mask value {value} is in both {other} and {name}{hint}")
                meaning[mask_code(value)] = name
        if self.outside not in (None, "ignore", *self.classes):
            raise ValueError(
                f"outside: {unknown('value', self.outside, ['ignore', *self.classes])}"
            )
        if self.labelled and self.outside == "ignore":
            raise ValueError(
                "`labelled` says that outlines are complete, and `outside: ignore` that they are "
                "not. Keep one"
            )
        return self

    @model_validator(mode="after")
    def _consistent_patterns(self) -> Self:
        first = self.images[0]
        for pattern in (
            *self.images[1:],
            *self.masks,
            self.labelled or "",
            self.cloud_masks or "",
            *self.layers.values(),
        ):
            if "{split}" in pattern and "{split}" not in first:
                raise ValueError(f"'{pattern}' has {{split}} but '{first}' has not; add it there")
        if len({has_stem(pattern) for pattern in self.images}) > 1:
            raise ValueError("either each of `images` has a *, or none has")
        return self

    @model_validator(mode="after")
    def _consistent_bands(self) -> Self:
        named: dict[str, Collection[str]] = {
            "band_map": self.band_map.values(),
            "wavelengths": self.wavelengths,
            "ranges": self.ranges,
        }
        given, read = self.model_bands(), (*self.bands, *self.layers)
        for key, bands in (*named.items(), ("omit", self.omit)):
            for band in bands:
                if canonical(band) not in map(canonical, known := read if key == "omit" else given):
                    raise ValueError(f"{key}: {unknown('band', band, known)}")
        every = [*read, *(own.name for own in self.formulas if own.kind != "decibels")]
        for index, band in enumerate(every):
            if canonical(band) in map(canonical, every[:index]):
                raise ValueError(f"{band} is twice among `bands`, `layers` and `derive`. Keep one")
        if not given:
            raise ValueError("`omit` leaves the model no band")
        # What a number means is not known until the files are.
        if not any(re.search(r"(?i)B\d", band) for band in self.bands):
            for formula in self.formulas:
                formula.among(read, read)
        for key, numbers in (("scale", self.scale), ("offset", self.offset)):
            if numbers is not None and len(numbers) not in (1, len(self.bands)):
                raise ValueError(
                    f"{key} takes one number, or one for each of the {len(self.bands)} bands"
                )
        if 0 in (self.scale or ()):
            raise ValueError("a scale of 0 would erase the band")
        return self


def _own_or_built_in(block: Any) -> Any:
    """Chosen here, so that an error is that of one kind of block and not of both."""
    if isinstance(block, BuiltInSettings) or (isinstance(block, dict) and set(block) == {"split"}):
        return BuiltInSettings.model_validate(block)
    return FolderSettings.model_validate(block)


DatasetSettings = Annotated[FolderSettings | BuiltInSettings, BeforeValidator(_own_or_built_in)]
