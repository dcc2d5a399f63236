"""Built-in encoders fetch their checkpoints at a commit."""

import re
from dataclasses import replace

import huggingface_hub

from cryobench.models.encoders.catalogue import BUILT_IN, DOFA
from cryobench.models.weights import StoredWeights, published, stored_weights
from cryobench.storage.folder import FolderStore


def test_the_hub_is_asked_for_a_whole_commit(monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, revision: revision or "main")
    unpinned = set()
    for form in (form for encoder in BUILT_IN.values() for form in encoder.forms()):
        if form.weights and form.weights.hub:
            with published(form.name, form.weights) as asked:
                if not re.fullmatch("[0-9a-f]{40}", str(asked)):
                    unpinned.add(form.name)
    assert unpinned == {"satlasnet", "s12_mae"}


def test_weights_that_were_fetched_without_a_pin_stay_in_use(tmp_path):
    store, declared = FolderStore(tmp_path), replace(DOFA.weights, revision="")
    stored = StoredWeights(
        declared=declared, was_given=False, source="", source_sha256="a", file="f", size=1
    )
    store.write("weights/dofa/weights.json", stored)
    assert stored_weights(store, DOFA) == stored
