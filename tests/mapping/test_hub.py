"""`hf:OWNER/MODEL`, against a stand-in for the Hub on loopback."""

import hashlib
import os
import re
import subprocess

import numpy as np
import rasterio

import cryobench
from tests.support.servers import JsonAnswers, serving
from tests.support.studies import COMMAND

COMMIT = "c0" * 20
NETWORK = """
import torch

class Net(torch.nn.Conv2d):
    def forward(self, images):
        return [super().forward(images)]

def build(config):
    return Net(len(config.bands), 8, 1)
"""


def hub_with(folder, fetched):
    files = {
        p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*.*") if p.is_file()
    }

    class Hub(JsonAnswers):
        def do_GET(self):
            route = self.path.partition("?")[0]
            if re.fullmatch("/api/models/ice/lakes(/revision/(main|v1))?", route):
                siblings = [{"rfilename": name} for name in files]
                return self.answer({"id": "ice/lakes", "sha": COMMIT, "siblings": siblings})
            if route.startswith("/api/models/ice/lakes/tree/"):
                return self.answer(
                    [
                        {
                            "type": "file",
                            "path": name,
                            "size": len(own),
                            "oid": hashlib.sha1(own).hexdigest(),
                        }
                        for name, own in files.items()
                    ]
                )
            if (name := route.removeprefix(f"/ice/lakes/resolve/{COMMIT}/")) not in files:
                return self.answer({"error": "Repository not found"}, 404)
            self.send_response(200)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(files[name]).hexdigest())
            self.send_header("Content-Length", str(len(files[name])))
            self.end_headers()
            if self.command == "GET":
                fetched.append(name)
                self.wfile.write(files[name])
            return None

        do_HEAD = do_GET

    return serving(Hub)


def test_a_model_comes_from_the_hub_and_then_from_its_cache(study, tmp_path):
    (study.folder / "net.py").write_text(NETWORK)
    study.change(grid={"encoders": ["python:net.py:build"]}, model={"head": "linear"})
    study.run()
    folder = cryobench.export(study.params, "lakes", tmp_path / "model", force=True)
    (folder / "model.onnx").write_bytes(b"large, and not needed")
    scene, fetched = min(study.data.glob("test/images/*")), []

    def predict(name, *options, offline="0"):
        hub = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub"), "HF_HUB_OFFLINE": offline}
        others = {key: own for key, own in os.environ.items() if not key.startswith("HF_")}
        return subprocess.run(
            [*COMMAND, "predict", name, scene, "-o", tmp_path / "maps", *options],
            env=others | hub | {"HF_HUB_DISABLE_TELEMETRY": "1"},
            capture_output=True,
            text=True,
        )

    with hub_with(folder, fetched) as address:
        assert "hf:ice/ponds cannot be fetched" in predict("hf:ice/ponds").stderr
        assert "give --trust-code" in predict("hf:ice/lakes@v1").stderr
    assert sorted(fetched) == ["code/net.py", "model.json", "model.safetensors"]
    outcome = predict("hf:ice/lakes@v1", "--trust-code", offline="1")
    assert outcome.returncode == 0, outcome.stderr
    with rasterio.open(tmp_path / "maps" / scene.name) as file:
        expected = cryobench.load_model(folder, trust_code=True).predict(scene)
        np.testing.assert_array_equal(file.read(1), expected)
