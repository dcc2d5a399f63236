"""What halving would have cost, on real imagery. Every rate is run to its end, with its scores at
the rungs, and the race is then replayed from them.

python benchmarks/regret.py DATA WORK --seeds 0
"""

import torch
from real_sets import arguments, study_of

from cryobench import stages
from cryobench.cli.output import print_table
from cryobench.evaluation.testing import ensemble_counts
from cryobench.experiment.fitting import train_job
from cryobench.experiment.grid import candidates, cells
from cryobench.experiment.jobs import Job, as_stored
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import Entrant, choose, race, rung_scores, rungs
from cryobench.experiment.study import Study

CPU = torch.device("cpu")
# Short trainings are the hard case, since a low rate has had the least time.
SEARCH = "grid.protocols=[lr_search]", "train.steps=200", "train.crop=96", "inference.flips=false"
RECIPES = {"best": [], "paper": ["recipe=paper", "model.decoder_channels=64"]}


def finished(study: Study, job: Job) -> Job:
    for pause in *rungs(job.steps), None:
        job = as_stored(study.store, job, with_rungs=True)
        if not job.ending and pause not in job.rungs:
            train_job(study.store, job, CPU, study.settings.speed, str(job.training), pause)
    return as_stored(study.store, job, with_rungs=True)


def compared(study: Study) -> list[str]:
    for stage in stages.ingest, stages.patch, stages.train:
        stage(study)
    ledger, [cell] = Ledger(study), cells(study)
    raced = filter(None, map(ledger.job, candidates(study, cell)))
    jobs = [job for job in (finished(study, job) for job in raced) if job.is_done]
    courses = race({job.key: Entrant(rung_scores(job)) for job in jobs}, jobs[0].steps)
    full, halved = choose(jobs), choose([j for j in jobs if courses[j.key].state == "run"])
    val = [study.scores(choice.val_counts).miou for choice in (full, halved)]
    test = [study.scores(ensemble_counts(study.store, c.jobs, CPU)).miou for c in (full, halved)]
    regrets = (f"{pair[0] - pair[1]:.1f}" for pair in (val, test))
    return [f"{full.rate:g}", f"{halved.rate:g}", *regrets]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    options = parser.parse_args()
    rows = [
        [name, recipe, str(seed), *compared(study)]
        for recipe in options.recipes
        for name in options.sets
        for seed in options.seeds
        for changes in [[*SEARCH, "lr_search.halving=true", *RECIPES[recipe]]]
        for study in [study_of(name, options.data, options.work, [seed], *changes)]
    ]
    header = ["set", "recipe", "seed", "full search", "halving", "on validation", "on test"]
    print_table("The chosen rate, and the mIoU that halving lost", header, rows, labels=2)


if __name__ == "__main__":
    main()
