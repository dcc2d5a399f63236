"""Format 1 stores and keys a training's spec as one flat record. This is the way there and back.

A field that format 1 has no name for goes by its path, as in `model.adapters`.
"""

from typing import Any

from cryobench.core.hashing import content_key

PARTS = ("data", "model", "model.encoder", "model.head", "optimisation")
_SAME_NAME = {
    "data": ("epoch_steps", "label_share"),
    "model": ("window",),
    "model.encoder": ("variant", "options", "weights_sha256", "tensors_sha256", "channels", "taps"),
    "model.head": ("width", "classes"),
    "optimisation": (
        *("seed", "lr", "weight_decay", "epochs", "batch_size", "eval_interval", "precision"),
    ),
}
NAMES = {f"{part}.{name}": name for part, names in _SAME_NAME.items() for name in names} | {
    "data.train": "train_data",
    "data.val": "val_data",
    "data.statistics": "statistics_data",
    "model.encoder.name": "encoder",
    "model.encoder.version": "encoder_version",
    "model.head.kind": "decoder",
}
PATHS = {name: path for path, name in NAMES.items()}


def flattened(spec: dict[str, Any]) -> dict[str, Any]:
    flat = dict(spec)
    for part in PARTS:
        flat |= {f"{part}.{name}": value for name, value in flat.pop(part).items()}
    flat["frozen"] = flat.pop("model.trained") != "all"
    if flat["model.encoder.width"] == flat["model.head.width"]:
        del flat["model.encoder.width"]
    return {NAMES.get(path, path): value for path, value in flat.items()}


def nested(flat: dict[str, Any]) -> dict[str, Any]:
    fields = {PATHS.get(name, name): value for name, value in flat.items()}
    fixed = "adapters" if fields.get("model.adapters") else "head"
    fields["model.trained"] = fixed if fields.pop("frozen") else "all"
    fields.setdefault("model.encoder.width", fields["model.head.width"])
    spec: dict[str, Any] = {}
    for path, value in fields.items():
        *parts, name = path.split(".")
        place = spec
        for part in parts:
            place = place.setdefault(part, {})
        place[name] = value
    return spec


def first_architecture_key(flat: dict[str, Any]) -> str:
    """What the first release filed a model's profile under. It overlooked an encoder's options."""
    names = "encoder", "encoder_version", "variant", "taps", "window", "decoder", "width"
    return content_key({name: flat[name] for name in names}, flat["classes"], len(flat["channels"]))
