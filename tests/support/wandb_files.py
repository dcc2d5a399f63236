"""Read the files of an offline W&B run, for which wandb has no public reader."""

import json
import struct
from types import SimpleNamespace

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def records(path):
    content, position, pending = path.read_bytes(), HEADER, b""
    while position + HEADER <= len(content):
        if BLOCK - position % BLOCK < HEADER:
            position += BLOCK - position % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", content, position)
        pending += content[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pending)
            pending = b""


def _values(items):
    result = {}
    for item in items:
        *parents, last = item.nested_key or [item.key]
        level = result
        for parent in parents:
            level = level.setdefault(parent, {})
        level[last] = json.loads(item.value_json)
    return result


def offline_runs(folder):
    runs = []
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        run = SimpleNamespace(files=path.parent / "files", history=[], summary={})
        for record in records(path):
            match record.WhichOneof("record_type"):
                case "run":
                    run.about, run.config = record.run, _values(record.run.config.update)
                case "history":
                    run.history.append(_values(record.history.item))
                case "summary":
                    run.summary |= _values(record.summary.update)
                case "exit":
                    run.exit_code = record.exit.exit_code
        runs.append(run)
    return runs


def logged(run, key):
    return [row[key] for row in run.history if key in row]


def table(run, key):
    content = json.loads((run.files / logged(run, key)[0]["path"]).read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]
