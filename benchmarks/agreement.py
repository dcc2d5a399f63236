"""How well `probe` ranks real encoders as `frozen` does, on three sets of real imagery.

python benchmarks/agreement.py DATA WORK --seeds 0
"""

import json
import statistics
from collections import defaultdict
from itertools import combinations

from real_sets import ENCODER, arguments, study_of
from scipy.stats import spearmanr

from cryobench import stages
from cryobench.cli.output import print_table
from cryobench.config.protocols import PROBE
from cryobench.evaluation.results import result_of
from cryobench.experiment.grid import cells
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.study import Study
from cryobench.models.weights import fetch_weights

ENCODERS = [
    *("galileo_nano", "galileo_control", "hf:facebook/dinov2-small"),
    *(f"timm:{ENCODER}", "timm:resnet50.a1_in1k"),
]
# The frozen study of examples/foundation_models.
SETTINGS = {
    "recipe": "paper",
    "grid.encoders": ENCODERS,
    "grid.protocols": ["probe", "frozen"],
    "train": {"steps": 200, "batch_size": 4, "lr": 1e-3, "eval_interval": 20, "crop": 96},
    "model.decoder_channels": 64,
    "encoders.galileo_control": {"base": "galileo_nano", "weights": "random"},
}


def mean_scores(study: Study) -> dict[str, tuple[float, float]]:
    """Each encoder's test mIoU as a probe and frozen."""
    for stage in stages.ingest, stages.patch, stages.train, stages.evaluate:
        stage(study)
    ledger, found = Ledger(study), defaultdict(list)
    for result in (result_of(ledger, cell) for cell in cells(study)):
        if result.scores:
            found[result.cell.encoder, result.cell.protocol is PROBE].append(result.scores.miou)
    return {
        name: (statistics.fmean(found[name, True]), statistics.fmean(found[name, False]))
        for name in study.encoders
        if found[name, True] and found[name, False]
    }


def main() -> None:
    options = arguments(__doc__).parse_args()
    changes = [f"{key}={json.dumps(value)}" for key, value in SETTINGS.items()]
    for name in options.sets:
        study = study_of(name, options.data, options.work, options.seeds, *changes)
        galileo = study.encoder_of(name, "galileo_nano")
        fetch_weights(study.store, [galileo], options.data / "galileo_nano" / "encoder.pt")
        scores = mean_scores(study)
        pairs = list(combinations(scores.values(), 2))
        alike = sum((a[0] > b[0]) == (a[1] > b[1]) for a, b in pairs)
        rho = spearmanr(*zip(*scores.values(), strict=True)).statistic
        print_table(
            f"{name}: {alike} of {len(pairs)} pairs in the same order; Spearman's rho {rho:.2f}",
            ["encoder", "probe", "frozen"],
            [[encoder, *(f"{miou:.1f}" for miou in both)] for encoder, both in scores.items()],
        )


if __name__ == "__main__":
    main()
