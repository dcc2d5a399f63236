"""The DAG: loop(datasets){ingest, patch} -> loop(shards){train, evaluate} -> aggregate.

Its shape is narrow on purpose: string items, one level of loops, order by `.after()`, and data
through the store. KFP runs nested loops, and conditions or outputs inside loops, unreliably.
"""

import tempfile
from pathlib import Path

from kfp import compiler, dsl
from kfp.dsl.graph_component import GraphComponent

from cryobench.components import aggregate, evaluate, ingest, patch, train
from cryobench.config import settings_to_json
from cryobench.grid import cells, shards
from cryobench.progress import log
from cryobench.store.folder import FolderStore
from cryobench.study import Study

from .cluster import cluster_warnings, for_pods, on_cpu, on_gpu


def benchmark_pipeline(study: Study) -> GraphComponent:
    """Cluster settings are fixed here, because KFP mishandles some of them as loop parameters."""
    cluster = study.settings.cluster
    pod_settings, study_root = for_pods(study)
    for warning in cluster_warnings(pod_settings):
        log.warning("%s", warning)
    study_json = settings_to_json(pod_settings)
    all_datasets, all_shards = list(study.datasets), shards(cells(study))

    @dsl.pipeline(name="cryobench", description="Ingest, patch, train, evaluate and aggregate.")
    def pipeline(
        settings: str = study_json,
        root: str = study_root,
        datasets: list[str] = all_datasets,
        shards: list[str] = all_shards,
    ) -> None:
        common = {"settings": settings, "root": root}
        with dsl.ParallelFor(datasets, parallelism=cluster.max_parallel) as dataset:
            ingested = on_cpu(ingest(**common, dataset=dataset), cluster)
            patched = on_cpu(patch(**common, dataset=dataset), cluster).after(ingested)
        with dsl.ParallelFor(shards, parallelism=cluster.max_parallel) as shard:
            trained = on_gpu(train(**common, shard=shard), cluster).after(patched)
            evaluated = on_gpu(evaluate(**common, shard=shard), cluster).after(trained)
        on_cpu(aggregate(**common), cluster).after(evaluated)

    return pipeline


def compile_pipeline(study: Study, output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        # KFP chooses the format by the file's suffix.
        compiled = Path(scratch) / "pipeline.yaml"
        compiler.Compiler().compile(benchmark_pipeline(study), str(compiled))
        FolderStore(output.parent).write_bytes(output.name, compiled.read_bytes())
