"""What each part of `recipe: best` adds, on validation. No test label is read.

python benchmarks/ablation.py DATA WORK --seeds 0
"""

import statistics
from functools import partial

import torch
from real_sets import ENCODER, STEPS, arguments, kept, study_of, trained

from cryobench.cli.output import print_table
from cryobench.core.hashing import content_key
from cryobench.evaluation.running import ensemble_scenes
from cryobench.experiment.jobs import Job
from cryobench.experiment.study import Study

# So that the last weights are scored, and not the luckiest.
LAST_WEIGHTS = f"train.eval_interval={STEPS}"
# One of the ponds' two validation images has its contrast reversed, and drowns every difference.
MORE_PONDS = f"datasets.ponds.split.val={[f'train_images_{n:04}' for n in (1, 4, 7, 10)]}"
VARIANTS = {
    "all parts": [],
    "no flips in prediction": ["inference.flips=false"],
    "no overlap": ["inference.overlap=0"],
    "no flips in training": ["train.augment.flips=false"],
    "no gain or offset": ["train.augment.gain=0", "train.augment.offset=0"],
    "no scale": ["train.augment.scale=0"],
    "no Dice": ["train.dice=0"],
    "no rare crops": ["train.rare_crops=0"],
    "no averaging": ["train.average=0"],
    "no warm-up": ["train.warmup=0"],
    "stepped decay": ["train.decay=stepped"],
    "a third of the rate": ["train.lr=2e-3"],
    "one rate for all": ["train.encoder_lr_factor=1"],
    "only RGB": [f'encoders."timm:{ENCODER}".bands=own'],
    "with speckle": ["train.augment.speckle=0.25"],
    "with class weights": ["train.class_weights=sqrt"],
}


def validated(study: Study, job: Job) -> dict[str, float]:
    counts = ensemble_scenes(study.store, [job], torch.device("cpu"), "val").counts.sum(axis=0)
    return {"miou": study.scores(counts).miou}


def score(study: Study) -> float:
    """The mean over the seeds. A variant that changes nothing for a set costs nothing."""
    return statistics.mean(
        kept(study.root / f"val-{key}.json", partial(validated, study, job))["miou"]
        for job in trained(study)
        for key in [content_key(job.key, job.inference.model_dump())]
    )


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    options = parser.parse_args()
    rows = []
    for variant in options.variants:
        found = [
            score(study_of(name, options.data, options.work, options.seeds, *changes))
            for name in options.sets
            for usual in [[LAST_WEIGHTS, *[MORE_PONDS] * (name == "ponds")]]
            for changes in [[*usual, *VARIANTS[variant]]]
        ]
        rows.append([variant, *(f"{miou:.1f}" for miou in (*found, statistics.mean(found)))])
    print_table("Validation mIoU", ["variant", *options.sets, "mean"], rows)


if __name__ == "__main__":
    main()
