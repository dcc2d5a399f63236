"""The built-in datasets: one module each, with its data card."""

from cryobench.datasets.builtin import caffe, glb, glid, gsdd, melt_ponds, shelf_bench, sicd

BUILT_IN = {
    module.DATASET.name: module.DATASET
    for module in (gsdd, glid, glb, sicd, caffe, shelf_bench, melt_ponds)
}
