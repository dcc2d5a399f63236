# A cryobench study. Relative paths start at this file's folder.
#   cryobench data add melt_ponds    get the example dataset (10 MB)
#   cryobench plan                   see what would run, and what the recipe chooses
#   cryobench run                    run it; --set train.steps=50 changes a value for one command

store: runs                      # where everything that is computed goes; or s3://bucket/prefix
recipe: best                     # for a good map. paper is the published protocol; see also fair
device: auto                     # or cpu, cuda, cuda:1, mps
# workers: auto                  # several trainings at once

grid:
  datasets: [melt_ponds]         # built in (cryobench list datasets), or declared below
  # encoders: [unet, forest]     # left out, the recipe picks them; see cryobench list encoders
  # protocols: [finetune]        # any of frozen, few_shot, finetune, lr_search, lora, probe
  seeds: [234]                   # three or more show how much of a gap is chance

train:                           # the recipe chooses whatever you leave out
  # steps: 1000
  # batch_size: 4
  # crop: 128

datasets:                        # your own; add the name to grid.datasets too
  # lakes:
  #   images: "data/lakes/{split}/images/*.tif"     # what * matches is the stem
  #   masks: "data/lakes/{split}/masks/{stem}.tif"  # {split} is optional: missing splits are cut
  #   bands: [B4, B3, B2]                           # in the file's order
  #   classes: {land: 0, lake: 255}                 # name: value in the mask files
  #   layers: {elevation: data/dem.tif}             # optional: further rasters, on any grid
  #   derive: [slope]                               # optional: also ndwi, ndsi, decibels and more
  #   ignore: [128]                                 # optional: mask values that are not scored
  #   group: "^([^_]+)_"                            # optional: what must not straddle splits
  #   split: {folds: 5}                             # optional: test every scene once
  #   pixel_size: 10                                # optional: metres, if not georeferenced

wandb:                           # off unless there is a project
  # project: cryobench
  # entity: my-team

cluster:                         # read only by cryobench compile and submit
  image: cryobench:latest        # built from docker/Dockerfile; pin it as name@sha256:...
  # s3_secret: cryobench-s3      # Secrets, by name
  # wandb_secret: cryobench-wandb
  # node_selector: {nvidia.com/gpu.present: "true"}
  # gpu_classes:                 # other nodes for chosen encoders
  #   large: {encoders: [croma, terramind], node_selector: {pool: a100}, memory: 64Gi}
