"""What each model costs to run."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from cryobench.config.protocols import Protocol
from cryobench.inference.records import Profile
from cryobench.render.tables import Table, Value, formatted
from cryobench.report.analysis import Analysis


class Cost(NamedTuple):
    """What one model takes to run on one window of a dataset."""

    dataset: str
    encoder: str
    window: tuple[int, int]
    device: str
    parameters: int
    profile: Profile | None
    probes: bool

    @property
    def per_megapixel(self) -> float | None:
        """In G multiply-adds. Unlike the count for a window, it can be compared between models."""
        operations = self.profile and self.profile.multiply_adds
        return operations / 1e3 / (self.window[0] * self.window[1]) if operations else None


def model_costs(analysis: Analysis) -> list[Cost]:
    found = {}
    for result in analysis.results:
        cell = result.cell
        key = cell.dataset, cell.encoder, cell.protocol.probes
        if key not in found and result.chosen and result.evaluation:
            job, device = result.chosen, result.evaluation.machine.device
            stored = (analysis.ledger.store.read(n, Profile) for n in job.profile_names(device))
            profile = next(filter(None, stored), None)
            found[key] = Cost(
                *key[:2], job.spec.model.window, device, job.record.parameters, profile, key[2]
            )
    return list(found.values())


def mean_per_megapixel(costs: list[Cost], protocol: Protocol) -> dict[str, float]:
    by_encoder = defaultdict(list)
    for cost in costs:
        if cost.per_megapixel and cost.probes == protocol.probes:
            by_encoder[cost.encoder].append(cost.per_megapixel)
    return {name: statistics.fmean(values) for name, values in by_encoder.items()}


def cost_table(costs: list[Cost]) -> Table | None:
    def figure(value: float | None, unit: float) -> Value:
        scaled = None if value is None else value / unit
        return formatted(scaled, ",.0f" if scaled and scaled >= 100 else ".3g")

    rows: list[list[Value]] = [
        [
            *(c.dataset, c.encoder + " (probe)" * c.probes, c.device, "{}x{}".format(*c.window)),
            figure(c.parameters, 1e6),
            figure(c.profile.multiply_adds if c.profile else None, 1e9),
            figure(c.per_megapixel, 1),
            figure(c.profile.seconds if c.profile else None, 1e-3),
            figure(c.profile.peak_bytes if c.profile else None, 1e6),
        ]
        for c in costs
    ]
    figures = "parameters, M", "multiply-adds, G", "G a megapixel", "latency, ms", "memory, MB"
    table = Table(
        "costs",
        "Cost of one window",
        ["dataset", "encoder", "device", "window", *figures],
        rows,
        "Parameters include frozen ones. Multiply-adds are counted as the layers were published. "
        "Latency and peak memory are for a batch of one as cryobench runs it on that device, which "
        "keeps rearranged copies of the head's weights.",
        labels=4,
    )
    return table if rows else None
