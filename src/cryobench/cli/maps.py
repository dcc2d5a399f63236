"""The commands that take a model out of a study, and make maps with it."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cryobench.cli.options import (
    DEFAULT_PARAMS,
    Buffer,
    DateFormat,
    Folder,
    Force,
    Overrides,
    Params,
    PixelSize,
    ZoneField,
    ZoneLayer,
    ZonesFile,
    ZoneWhere,
    flag,
    open_study,
    open_zones,
    text_option,
)
from cryobench.core.errors import DataError, SettingsError
from cryobench.core.text import count

if TYPE_CHECKING:
    from cryobench.geo.sources import UnopenedScene
    from cryobench.inference.exports import ModelRecord
    from cryobench.predict.records import Map

SOME_FAILED, ALL_FAILED = 1, 2
MOST_LISTED = 40
SCENES = "Image files, products, arrays, or STAC items and their addresses."

ModelDir = Annotated[
    Path,
    typer.Argument(metavar="MODEL_DIR", help="The folder that `export` wrote, or hf:OWNER/MODEL."),
]
Bands = Annotated[
    str | None, text_option("A,B", "The bands' names in order, for files that lack them.")
]
Stack = Annotated[
    bool, flag("stack", "The files are the bands of one scene, on the first one's grid.")
]
NoData = Annotated[
    list[float] | None,
    text_option("V", "A value that means no data, where the files do not say so."),
]
Clouds = Annotated[
    str | None,
    text_option(
        "A,B",
        "The flags that hide a product's pixels: of cloud, dilated, cirrus, shadow and snow; or "
        "none. By default, as in training.",
    ),
]
CloudMask = Annotated[
    str | None,
    text_option("FILE", "Your own cloud mask, 0 where clear. {stem} stands for a scene's name."),
]
Layers = Annotated[
    list[str] | None,
    text_option(
        "NAME=FILE", "A layer that the model needs, on any grid. {stem} stands for a scene's name."
    ),
]
Area = Annotated[
    str | None,
    text_option("FILE", "Map only the rectangle round these polygons, or `all` of a scene."),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:<number> or mps.")]
TrustCode = Annotated[bool, flag("trust-code", "Run the Python code in the model's folder.")]
ForceMap = Annotated[
    bool,
    flag(
        "force",
        "Replace files that you made or edited, which go to kept/. Also map a scene that seems to "
        "be in the wrong units.",
    ),
]


def export(
    params: Params = DEFAULT_PARAMS,
    overrides: Overrides = None,
    *,
    dataset: Annotated[str, typer.Option(help="The dataset that it was trained on.")],
    out: Folder,
    encoder: Annotated[
        str | None, typer.Option(help="Choose only among this encoder's models.")
    ] = None,
    protocol: Annotated[str | None, typer.Option(help="Choose only among this protocol's.")] = None,
    seed: Annotated[int | None, typer.Option(help="Choose only among this seed's.")] = None,
    ensemble: Annotated[bool, flag("ensemble", "Average the model's seeds and folds.")] = False,
    refit: Annotated[bool, flag("refit", "Train its settings again, on all labels.")] = False,
    by: Annotated[
        str,
        text_option(
            "MEASURE",
            "Choose by miou or another metric on validation, such as front_error, lakes_found, "
            "area_bias or boundary_f1.",
        ),
    ] = "miou",
    force: Annotated[
        bool,
        flag(
            "force",
            "Export a model that is unfit or whose data has changed, and move files that you "
            "edited to kept/.",
        ),
    ] = False,
    onnx: Annotated[bool, flag("onnx", "Also model.onnx, to run without cryobench.")] = False,
) -> None:
    """Write the model that is best on validation as a self-contained folder."""
    from cryobench.exporting import writing
    from cryobench.render.words import bias_in_words
    from cryobench.stages.patch import repairing

    study = open_study(params, overrides)
    record = repairing(
        study,
        lambda: writing.export(
            study, dataset, out, encoder, protocol, seed, ensemble, refit, by, force, onnx
        ),
    )
    model = record.provenance["model"]
    model += f", seed {record.provenance['seed']}" * (len(study.settings.grid.seeds) > 1)
    members = f", as an ensemble of {1 + len(record.other_members)}" * bool(record.other_members)
    refitted = ", refitted on all labels" * bool(record.provenance["refit"])
    why = record.provenance["chosen by"]
    how = f"chosen by {why}" if why else "the best on validation"
    how += " among those asked for" * bool(encoder or protocol or seed is not None)
    print(f"{dataset}: exported {model}{members}{refitted}: {how}.")
    if formula := record.provenance["formula"]:
        print(f"Its formula: {formula}.")
    if record.unfit:
        print("It is not fit for use, and its card and all its maps say so.")
    if "test_miou" in record.scores:
        print(f"Its test mIoU is {record.scores['test_miou']:.2f}.")
    if "quoted_miou" in record.scores:
        quoted = "For comparison, {quoted_miou:.2f} is the score of {quoted_from}."
        print(quoted.format_map(record.scores))
    print(record.scores.get("at_points") or bias_in_words(record.area_bias, record.classes))
    if onnx:
        print(f"{out / 'model.onnx'} was checked against torch. The card shows how to run it.")
    print(f"Its card: {out / 'README.md'}")


def search(
    catalogue: Annotated[str, text_option("URL", "The address of a STAC API.")],
    collection: Annotated[str, text_option("ID", "One of its collections.")],
    area: Annotated[
        Path, text_option("FILE", "Polygons round your area. A scene must reach them.")
    ],
    dates: Annotated[
        str,
        text_option(
            "A/B", "Both ends count, as in 2016/2024 or 2020-06-01/2020-09-30. `..` is an open end."
        ),
    ],
    out: Folder,
    months: Annotated[
        str | None, text_option("A-B", "Only these of each year, as in 7-9, 6,8 or dec-feb.")
    ] = None,
    max_cloud: Annotated[
        float | None,
        text_option("PERCENT", "The most of your area that an overpass may leave unseen."),
    ] = None,
    clearest: Annotated[
        bool,
        flag(
            "clearest",
            "Keep each year's clearest overpass, or each season's if --months spans New Year.",
        ),
    ] = False,
    force: Force = False,
) -> None:
    """Find an area's scenes in a STAC catalogue, and save their items for `predict` or `images`."""
    from cryobench.geo import search as searching
    from cryobench.render.words import percent

    found = searching.search(
        *(catalogue, collection, area, dates, out),
        months=months,
        max_cloud=max_cloud,
        clearest=clearest,
        force=force,
    )
    for scene in found[:MOST_LISTED]:
        clear = "" if scene.clear is None else f", {percent(scene.clear)} of your area clear"
        print(f"{scene.path}: {scene.date}{clear}")
    print(f"Saved {count(len(found), 'item')}. Only the rectangle round your area will be read.")
    print(f"To map them: {shlex.join(['cryobench', 'predict', 'MODEL', str(out), '-o', 'maps'])}")


def predict(
    model_dir: ModelDir,
    images: Annotated[list[str], typer.Argument(metavar="IMAGE...", help=SCENES)],
    out: Folder,
    bands: Bands = None,
    stack: Stack = False,
    frames: Annotated[
        bool, flag("frames", "Each .npy file holds several scenes, along its first axis.")
    ] = False,
    mosaic: Annotated[bool, flag("mosaic", "Join the scenes into one map, mosaic.tif.")] = False,
    probabilities: Annotated[bool, flag("probabilities", "Also <stem>.probabilities.tif.")] = False,
    polygons: Annotated[bool, flag("polygons", "Also <stem>.gpkg, with any fronts.")] = False,
    areas: Annotated[bool, flag("areas", "Also areas.csv, by scene and class.")] = False,
    quicklook: Annotated[bool, flag("quicklook", "Also <stem>.quicklook.png.")] = False,
    doubt: Annotated[bool, flag("doubt", "Also <stem>.doubt.tif: the chance of error.")] = False,
    zones: ZonesFile = None,
    zone_field: ZoneField = None,
    zone_layer: ZoneLayer = None,
    zone_where: ZoneWhere = None,
    buffer: Buffer = 0,
    min_area: Annotated[
        str | None,
        text_option(
            "KM2", "Merge smaller pieces into a neighbour. Or with a unit: 900m2, 0.5ha, 20px."
        ),
    ] = None,
    calibrated: Annotated[
        bool, typer.Option(help="Calibrate the probabilities, or give the network's own.")
    ] = True,
    nodata: NoData = None,
    clouds: Clouds = None,
    cloud_mask: CloudMask = None,
    layer: Layers = None,
    area: Area = None,
    date_format: DateFormat = None,
    overlap: Annotated[
        float | None,
        text_option(
            "SHARE", "Overlap windows by up to 0.75, to hide their edges. By default, as tested."
        ),
    ] = None,
    flips: Annotated[
        bool | None, typer.Option(help="Average over eight flips and turns. By default, as tested.")
    ] = None,
    pixel_size: PixelSize = None,
    device: Device = "auto",
    precision: Annotated[
        str | None, typer.Option(help="fp32, tf32, bf16 or auto, if not as in training.")
    ] = None,
    trust_code: TrustCode = False,
    force: ForceMap = False,
) -> None:
    """Map each image, product or array as DIR/<stem>.tif. A bad one is reported, and the rest
    are mapped."""
    from cryobench.core.progress import log
    from cryobench.predict.mosaic import MOSAIC

    if stack and (mosaic or frames):
        other = "--mosaic" if mosaic else "--frames"
        raise SettingsError(
            f"--stack takes the files as one scene, and {other} as several. Give one"
        )
    record, scenes, layers = _inputs(model_dir, images, layer, stack, frames)
    stems = [MOSAIC] if mosaic else [scene.stem for scene in scenes]
    targets = {(out / f"{stem}.tif").resolve() for stem in stems}
    if clashes := [image for image in images if Path(image).resolve() in targets]:
        raise SettingsError(f"a map would replace the image {clashes[0]}. Name another folder")
    outlines = open_zones(zones, zone_field, zone_layer, zone_where, buffer)

    # Only now, since torch takes seconds to import and the errors above need not wait for it.
    from cryobench.predict.model import load_model, read_options
    from cryobench.predict.outputs import OutputOptions
    from cryobench.predict.prediction import PredictOptions
    from cryobench.predict.sieve import least_area
    from cryobench.render.words import bias_in_words

    reading = read_options(bands, nodata, clouds, cloud_mask, layers, pixel_size, area, date_format)
    options = PredictOptions(overlap, pixel_size, force)
    outputs = OutputOptions(
        polygons=polygons,
        quicklook=quicklook,
        probabilities=probabilities,
        doubt=doubt,
        areas=areas,
        zones=outlines,
        min_area=least_area(min_area),
        mosaic=MOSAIC if mosaic else None,
        force=force,
    )
    model = load_model(
        model_dir, device, precision, trust_code=trust_code, flips=flips, calibrated=calibrated
    )
    failed, unmasked = len(stems), 0
    for made in model.write_maps(scenes, out, reading, options, outputs, on_error=log.error):
        print(_summary(made), flush=True)
        is_said = any(found.code == "no quality band" for found in made.diagnostics)
        failed, unmasked = failed - 1, unmasked + (made.may_hold_cloud and not is_said)
    if unmasked:
        print(
            f"Cloud was not masked in {count(unmasked, 'map')}. If there is any, give --cloud-mask."
        )
    if failed < len(stems):
        print(bias_in_words(record.area_bias, model.classes))
    if failed:
        log.error("%s of %d could not be mapped", count(failed, "scene"), len(scenes))
        raise typer.Exit(ALL_FAILED if failed == len(scenes) else SOME_FAILED)


def suggest(
    model_dir: ModelDir,
    images: Annotated[list[str], typer.Argument(metavar="SCENE...", help=SCENES)],
    points: Annotated[int, typer.Option("-n", "--points", help="How many, in all the scenes.")],
    out: Annotated[Path, typer.Option("-o", "--out", metavar="NEXT.gpkg", help="A new file.")],
    bands: Bands = None,
    stack: Stack = False,
    nodata: NoData = None,
    clouds: Clouds = None,
    cloud_mask: CloudMask = None,
    layer: Layers = None,
    area: Area = None,
    device: Device = "auto",
    trust_code: TrustCode = False,
    force: ForceMap = False,
) -> None:
    """Find the places that are most worth labelling next, to fill in and add to `masks`."""
    from cryobench.analysis import suggesting

    _, scenes, layers = _inputs(model_dir, images, layer, stack)
    suggesting.suggest(
        *(model_dir, scenes, points, out),
        bands=bands,
        nodata=nodata,
        clouds=clouds,
        cloud_mask=cloud_mask,
        layers=layers,
        area=area,
        device=device,
        trust_code=trust_code,
        force=force,
    )
    print(f"Open {out} over the imagery, and set `class` at each point that you can tell.")
    print(f"{suggesting.sheet_of(out)} shows each place.")
    print("Then add the file at the end of `masks`, and run: cryobench run")


def _inputs(
    model_dir: Path, images: list[str], layer: list[str] | None, stack: bool, frames: bool = False
) -> "tuple[ModelRecord, list[UnopenedScene], dict[str, Path]]":
    """The model's record, the scenes and their layers. None of this waits for torch."""
    from cryobench.inference.exports import open_export
    from cryobench.predict.scenes import ReadOptions, find_scenes, frames_in

    _, record = open_export(model_dir)
    if strays := [text for text in layer or () if "=" not in text.strip("=")]:
        raise SettingsError(f"--layer is like elevation=dem.tif, and not '{strays[0]}'")
    pairs = (text.split("=", 1) for text in layer or ())
    layers = {name.strip(): Path(file.strip()).expanduser() for name, file in pairs}
    ReadOptions(layers=layers).layers_for(record)
    scenes = frames_in(images) if frames else find_scenes(images, record, stack)
    if len(scenes) == 1 and (problem := scenes[0].problem):
        raise DataError(problem)
    return record, scenes, layers


def _summary(made: "Map") -> str:
    from cryobench.render.words import amount, distinct, percent

    km2 = made.area_km2 or {}
    amounts = ", ".join(f"{name} {amount(km2.get(name), n)}" for name, n in made.pixels.items())
    seen = f"{amounts}{' seen' * (made.observed < 1)}; {percent(made.observed)} observed"
    summary = f"{made.path}: {seen if made.observed else 'nothing was observed'}"
    if shares := [zone.observed for zone in made.zones.values()]:
        whole, part = shares.count(1), sum(0 < share < 1 for share in shares)
        summary += f"; of {count(len(shares), 'zone')}, {whole:,} wholly and {part:,} in part"
    codes = ", ".join(distinct(found.code for found in made.diagnostics))
    return summary + f" (warning: {codes})" * bool(codes)
