"""Let all the probes of one encoder and dataset share its features."""

import torch

from cryobench.config.schema import SpeedSettings
from cryobench.experiment.jobs import Job
from cryobench.inference.devices import describe_machine
from cryobench.inference.features import FeatureCache, Recall, features_key
from cryobench.models.segmenter import Segmenter


def window_recall(model: Segmenter, job: Job, device: torch.device, speed: SpeedSettings) -> Recall:
    """For a model that is still on the CPU. Neither seed, rate nor share of labels is in the key,
    unless the encoder's weights are random."""
    spec, cache = job.spec, None
    if speed.feature_cache_gb:
        rounding = spec.optimisation.precision, describe_machine(device).model_dump()
        key = features_key(model.encoder, spec.model, "windows", spec.data.statistics, rounding)
        cache = FeatureCache(key, speed.feature_cache_gb * 1e9)
    return Recall(cache)
