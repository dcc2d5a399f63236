"""What the declarations say, as text for `list encoders` and the docs."""

from cryobench.models.encoders.catalogue import BUILT_IN, S2_L1C, S2_L2A
from cryobench.models.encoders.declaration import Departure, Encoder

RECIPE = "paper"


def facts(form: Encoder) -> dict[str, str]:
    """Of one variant, as the `paper` recipe uses it."""
    departure = form.recipes.get(RECIPE, Departure())
    size = "whole tile" if form.input_size is None else f"{form.input_size} px"
    weights, every = form.weights, "-" if form.fitting else "each stage"
    by_hand = "" if weights is None or weights.hub or weights.url else ", by hand"
    return {
        "model": form.summary,
        "bands": _bands(form, departure),
        "input": size,
        "taps": ", ".join(map(str, departure.taps or form.taps)) or every,
        "weights": f"{weights.file} from {weights.source}{by_hand}" if weights else "none",
        "licence": form.licence or "-",
        "citation": form.citation or "-",
    }


def _bands(form: Encoder, departure: Departure) -> str:
    if form.bands is None:
        return "the dataset's, by wavelength" if form.by_wavelength else "the dataset's"
    if form.groups:
        return f"any of the groups {'; '.join(map(' '.join, form.groups))}"
    text = " ".join(form.bands).replace(" ".join(S2_L1C), "B1-B12 with B8A")
    text = text.replace(" ".join(S2_L2A), "B1-B12 with B8A, without B10").replace(
        "B10 VV", "B10; VV"
    )
    changes = [
        f"{slot} gets {band or 'zeros'}"
        for slot, band in departure.band_map.items()
        if slot in form.bands
    ]
    return f"{text} ({', '.join(changes)})" if changes else text


def markdown_table() -> str:
    rows = [
        ["Name", "Model", "Bands", "Input", "Taps", "Weights", "Licence", "Citation"],
        ["---"] * 8,
    ]
    for form in (form for encoder in BUILT_IN.values() for form in encoder.forms()):
        found = facts(form)
        if form.weights:
            link = f"[{form.weights.file}]({form.weights.source})"
            found["weights"] = link + (", by hand" if found["weights"].endswith("by hand") else "")
        rows.append([f"`{form.name}` {form.variant}".strip(), *found.values()])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    print(markdown_table(), end="")
