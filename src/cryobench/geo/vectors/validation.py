"""Find the broken features of a vector file that is text: GeoJSON and its kin, KML and GML.

GDAL reads these leniently. It drops a feature, part or ring that it cannot parse, or takes a bad
number for zero, and what is left looks whole. So the text is checked before GDAL reads it.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any
from xml.etree.ElementTree import Element

from cryobench.core.documents import parse_xml, parsing_json
from cryobench.core.errors import DataError
from cryobench.core.text import count, few, shortened

# What each level of a geometry's coordinates is a list of. LinearRing is Earth Engine's.
LEVELS: dict[str, tuple[str, ...]] = {
    "point": (),
    "multipoint": ("point",),
    "linestring": ("position",),
    "linearring": ("position",),
    "multilinestring": ("part", "position"),
    "polygon": ("ring", "position"),
    "multipolygon": ("part", "ring", "position"),
}
ESRI_TYPES = {"rings": "polygon", "paths": "multilinestring", "points": "multipoint"}
KML_COLLECTIONS = ("MultiGeometry", "MultiPolygon", "MultiLineString", "MultiPoint")
KML_GEOMETRIES = ("Point", "LineString", "LinearRing", "Polygon", *KML_COLLECTIONS)
NOT_CLOSED = "does not end where it starts"
_SOUND_GEOMETRY = {"type": "Point", "coordinates": []}
_SOUND_FEATURE = {"type": "Feature", "geometry": None}
_NOT_BETWEEN_TEXTS = re.compile(r"[^\s\x1e\x1a]")


@dataclass
class Validity:
    """What a file's text holds. `features` is None where GDAL counts them in another way."""

    features: int | None = None
    broken: list[str] = field(default_factory=list)
    unclosed: list[str] = field(default_factory=list)

    def add(self, name: str, faults: list[str]) -> None:
        if fault := next((fault for fault in faults if not fault.endswith(NOT_CLOSED)), None):
            self.broken.append(f"{name}: {fault}")
        elif faults:
            self.unclosed.append(name)


def refuse_broken(shown: object, broken: list[str], noun: str = "feature") -> None:
    if broken:
        raise DataError(
            f"{shown} has {count(len(broken), f'broken {noun}')}: {few(broken, 3, '; ')}. "
            f"Correct or delete {'it' if len(broken) == 1 else 'them'}"
        )


def naming_fields(keys: Iterable[str]) -> list[str]:
    """The attributes by which a feature is best found in a GIS."""
    keys = list(keys)
    return ([key for key in keys if re.search("(?i)id$|name$", key)] or keys)[:2]


def feature_name(number: object, attributes: Iterable[tuple[str, object]]) -> str:
    known = ", ".join(f"{key} {value}" for key, value in attributes if value is not None)
    return f"feature {number}" + (f" ({shortened(known, 120)})" if known else "")


def validate_json(content: bytes, shown: str) -> Validity:
    """GeoJSON, a sequence of its features, Esri JSON or TopoJSON."""
    documents, decoder = [], json.JSONDecoder(object_hook=_dropped_if_sound, strict=False)
    with parsing_json(content, shown):
        text, end = content.decode("utf-8-sig"), 0
        while start := _NOT_BETWEEN_TEXTS.search(text, end):
            document, end = decoder.raw_decode(text, start.start())
            documents.append(document)
    if not documents:
        raise DataError(f"{shown} is cut short: it is empty. Replace it")
    if _type(documents[0]) == "topology":
        return _topology(documents[0])
    listed = _member(documents[0], "features") if len(documents) == 1 else None
    features = listed if isinstance(listed, list) else documents
    is_esri = listed is not None and bool({"geometryType", "fields"} & set(documents[0]))
    kinds = (*LEVELS, "geometrycollection", "feature") if listed is None else ("featurecollection",)
    if len(documents) == 1 and not is_esri and _type(documents[0]) not in kinds:
        raise DataError(
            f"{shown} is not GeoJSON: its `type` is {_shown_type(documents[0])}"
            f"{', and it has no `features`' * (listed is None)}. Save it as a FeatureCollection"
        )
    validity = Validity(len(features))
    for index, feature in enumerate(features):
        if feature is _SOUND_FEATURE:
            continue
        if is_esri and isinstance(feature, dict):
            faults = list(_esri_faults(feature.get("geometry")))
        elif listed is None and _type(feature) in (*LEVELS, "geometrycollection"):
            faults = list(_geometry_faults(feature))
        else:
            faults = list(_feature_faults(feature))
        validity.add(_json_name(feature, index), faults)
    return validity


def _dropped_if_sound(value: dict[str, Any]) -> dict[str, Any]:
    """Keeps the parser from holding a large file, at ten times its size as text."""
    if "coordinates" in value:
        return value if any(_geometry_faults(value)) else _SOUND_GEOMETRY
    is_sound = value.get("geometry") is _SOUND_GEOMETRY and value.get("type") == "Feature"
    return _SOUND_FEATURE if is_sound else value


def _member(value: Any, key: str, default: Any = None) -> Any:
    """In any letter case, as GDAL finds it."""
    if not isinstance(value, dict):
        return default
    if key in value:
        return value[key]
    return next((inner for name, inner in value.items() if name.lower() == key), default)


def _type(value: Any) -> str:
    return found.lower() if isinstance(found := _member(value, "type"), str) else ""


def _shown(value: Any) -> str:
    return shortened(json.dumps(value, ensure_ascii=False), 60)


def _shown_type(value: Any) -> str:
    return "missing" if (found := _member(value, "type")) is None else _shown(found)


def _json_name(feature: Any, index: int) -> str:
    attributes = _member(feature, "properties") or _member(feature, "attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    number = _member(feature, "id")
    if isinstance(number, str):
        attributes = {"id": number} | attributes
    pairs = [(key, attributes[key]) for key in naming_fields(attributes)]
    return feature_name(number if isinstance(number, int) else index, pairs)


def _feature_faults(feature: Any) -> Iterator[str]:
    if not isinstance(feature, dict):
        yield f"it is {_shown(feature)}, not a feature"
    elif _member(feature, "type") != "Feature":
        yield f'its `type` is {_shown_type(feature)}, not "Feature"'
    elif (geometry := _member(feature, "geometry", ...)) is ...:
        yield "its `geometry` is missing"
    elif geometry:
        yield from _geometry_faults(geometry)


def _geometry_faults(geometry: Any) -> Iterator[str]:
    kind = _type(geometry)
    key = "geometries" if kind == "geometrycollection" else "coordinates"
    if not isinstance(geometry, dict):
        yield f"{_shown(geometry)} is not a geometry"
    elif kind not in LEVELS and key == "coordinates":
        yield f'its geometry\'s `type` is {_shown_type(geometry)}, not one such as "Polygon"'
    elif not isinstance(inner := _member(geometry, key), list):
        yield f"its geometry has no list of `{key}`"
    elif key == "geometries":
        for number, part in enumerate(inner, 1):
            yield from (f"in geometry {number}, {fault}" for fault in _geometry_faults(part))
    elif inner not in ([], [[]]):
        yield from _coordinate_faults(inner, LEVELS[kind])


def _coordinate_faults(value: Any, levels: tuple[str, ...], where: str = "") -> Iterator[str]:
    """`where` leads to the value, as in "part 2, ring 1"."""
    it = where or "its geometry"
    if not levels:
        if not _is_position(value):
            yield f"{it} is {_shown(value)}, not two or three numbers"
        return
    if not isinstance(value, list) or not value:
        yield f"{it} is {_shown(value)}, not a list of {levels[0]}s"
        return
    if len(levels) > 1 or not _are_plain_positions(value):
        step, faults = f"{where}{', ' if where else ''}{levels[0]}", list[str]()
        for number, inner in enumerate(value, 1):
            faults += _coordinate_faults(inner, levels[1:], f"{step} {number}")
        if faults:
            yield from faults
            return
    if levels == ("position",):
        is_ring = "ring" in where
        if len(value) < (least := 4 if is_ring else 2):
            yield f"{it} has {count(len(value), 'position')}, and needs {least}"
        elif is_ring and value[0][:2] != value[-1][:2]:
            yield f"{it} {NOT_CLOSED}"


def _is_position(value: Any) -> bool:
    """A height must be a number, though it is not used. What follows it may be anything."""
    return (
        isinstance(value, list)
        and _are_plain_positions([value[:2]])
        and (len(value) < 3 or type(value[2]) in (int, float))
    )


def _are_plain_positions(line: list[Any]) -> bool:
    """Tells the usual case without a loop in Python."""
    try:
        numbers = list(chain.from_iterable(line))
        are_numbers = set(map(type, numbers)) <= {int, float}
        return are_numbers and min(map(len, line)) > 1 and math.isfinite(sum(numbers))
    except (TypeError, OverflowError):
        return False


def _esri_faults(geometry: Any) -> Iterator[str]:
    for key, kind in ESRI_TYPES.items():
        if (coordinates := _member(geometry, key)) is not None:
            yield from _geometry_faults({"type": kind, "coordinates": coordinates})


def _topology(document: dict[str, Any]) -> Validity:
    """TopoJSON's features list, by index, the lines that they share."""
    arcs, objects, validity = document.get("arcs"), document.get("objects"), Validity()
    arcs = arcs if isinstance(arcs, list) else []
    of_arc = [any(_coordinate_faults(arc, ("position",))) for arc in arcs]

    def faults(value: Any, levels: tuple[str, ...]) -> Iterator[str]:
        if levels and isinstance(value, list) and value:
            yield from (fault for inner in value for fault in faults(inner, levels[1:]))
        elif levels or type(value) is not int or not -len(arcs) <= value < len(arcs):
            yield f"its `arcs` have {_shown(value)}, which leads to no arc"
        elif of_arc[index := max(value, ~value)]:
            yield from _coordinate_faults(arcs[index], ("position",), f"arc {index}")

    for layer in objects.values() if isinstance(objects, dict) else ():
        listed = _member(layer, "geometries")
        for index, feature in enumerate(listed if isinstance(listed, list) else [layer]):
            if "point" in (kind := _type(feature)) or (kind and kind not in LEVELS):
                validity.add(_json_name(feature, index), list(_geometry_faults(feature)))
            elif found := _member(feature, "arcs"):
                validity.add(_json_name(feature, index), list(faults(found, LEVELS.get(kind, ()))))
    return validity


def validate_xml(content: bytes, shown: str) -> Validity:
    """KML's placemarks, or the numbers of GML's features."""
    root, validity = parse_xml(content, shown), Validity()
    for number, placemark in enumerate(root.iter("Placemark"), 1):
        # Google Earth saves a shape that was never drawn with no coordinates.
        if any((found.text or "").strip() for found in placemark.iter("coordinates")):
            name = shortened(placemark.findtext("name") or "no name", 120)
            validity.add(f"placemark {number} ({name})", list(_kml_faults(placemark)))
    members = chain(root.iter("featureMember"), root.iter("member"), root.iter("featureMembers"))
    for index, feature in enumerate(chain.from_iterable(members)):
        texts = (x.text or "" for x in feature.iter() if x.tag in ("pos", "posList", "coordinates"))
        words = (_number(word) for text in texts for word in text.replace(",", " ").split())
        faults = [f"{_shown(word)} is not a number" for word in words if isinstance(word, str)]
        validity.add(feature_name(index, []), faults)
    return validity


def _kml_faults(parent: Element) -> Iterator[str]:
    for element in parent:
        if element.tag in KML_COLLECTIONS:
            yield from _kml_faults(element)
        elif element.tag == "Polygon":
            yield from _kml_polygon_faults(element)
        elif element.tag in KML_GEOMETRIES:
            if positions := _kml_positions(element):
                yield from _coordinate_faults(positions, ("point",), element.tag)
        elif element.find(".//coordinates") is not None:
            yield f"<{element.tag}> is not a geometry of KML"


def _kml_polygon_faults(polygon: Element) -> Iterator[str]:
    outer, inner = polygon.findall("outerBoundaryIs"), polygon.findall("innerBoundaryIs")
    rings = [ring for boundary in outer + inner for ring in boundary.findall("LinearRing")[:1]]
    has_shell = len(outer) == 1 and outer[0].find("LinearRing") is not None
    if not has_shell or len(polygon.findall(".//coordinates")) > len(rings):
        yield "a polygon needs one <outerBoundaryIs>, and an <innerBoundaryIs> for each hole"
    else:
        yield from _coordinate_faults(list(map(_kml_positions, rings)), LEVELS["polygon"])


def _kml_positions(geometry: Element) -> list[list[float | str]]:
    """Spaces may surround a comma, and a comma may follow a height."""
    text = re.sub(r" ?, ?", ",", " ".join((geometry.findtext("coordinates") or "").split()))
    runs = (list(map(_number, run.rstrip(",").split(","))) for run in text.split())
    return [run[start : start + 3] for run in runs for start in range(0, len(run), 3)]


def _number(word: str) -> float | str:
    try:
        return number if math.isfinite(number := float(word)) else word
    except ValueError:
        return word
