"""What halving would have cost, on real imagery. Every rate is run to its end, with its scores at
the rungs, and the race is then replayed from them.

python benchmarks/regret.py DATA WORK --seeds 0
"""

from dataclasses import replace

import torch
from real_sets import arguments, study_of

from cryobench import stages
from cryobench.cli.output import print_table
from cryobench.evaluation.running import ensemble_scenes
from cryobench.experiment.fitting import train_job
from cryobench.experiment.grid import candidates, cells
from cryobench.experiment.jobs import Job, as_stored
from cryobench.experiment.ledger import Ledger
from cryobench.experiment.selection import Entrant, best_of_each_fold, race, rung_scores, rungs
from cryobench.experiment.study import Study

CPU = torch.device("cpu")
# Short trainings are the hard case, since a low rate has had the least time.
SEARCH = (
    *("recipe=paper", "grid.protocols=[lr_search]", "lr_search.halving=true"),
    *("train.steps=200", "train.crop=96", "model.decoder_channels=64"),
)


def finished(study: Study, job: Job) -> Job:
    for pause in *rungs(job.steps), None:
        job = as_stored(study.store, replace(job, pause=pause), with_rungs=True)
        if not job.stored_record and pause not in job.rungs:
            train_job(study.store, job, CPU, study.settings.speed, str(job.training))
    return as_stored(study.store, job, with_rungs=True)


def compared(study: Study) -> list[str]:
    for stage in stages.ingest, stages.patch, stages.train:
        stage(study)
    ledger, [cell] = Ledger(study), cells(study)
    raced = filter(None, map(ledger.job, candidates(study, cell)))
    jobs = [job for job in (finished(study, job) for job in raced) if job.is_done]
    _, pruned = race({job.key: Entrant(rung_scores(job)) for job in jobs}, jobs[0].steps)
    chosen = [
        *best_of_each_fold(jobs),
        *best_of_each_fold([j for j in jobs if j.key not in pruned]),
    ]
    val = [study.scores(job.record.history.best.counts).miou for job in chosen]
    tested = (ensemble_scenes(study.store, [job], CPU) for job in chosen)
    test = [study.scores(scenes.counts.sum(axis=0)).miou for scenes in tested]
    regrets = (f"{full - halved:.1f}" for full, halved in (val, test))
    return [*(f"{job.training.lr:g}" for job in chosen), *regrets]


def main() -> None:
    options = arguments(__doc__).parse_args()
    rows = [
        [name, str(seed), *compared(study_of(name, options.data, options.work, [seed], *SEARCH))]
        for name in options.sets
        for seed in options.seeds
    ]
    header = ["set", "seed", "full search", "halving", "on validation", "on test"]
    print_table("The chosen rate, and the mIoU that halving lost", header, rows)


if __name__ == "__main__":
    main()
