# A cryobench study. Relative paths start at this file's folder.
#   cryobench data add melt_ponds    get the example dataset (10 MB)
#   cryobench plan                   see what would run
#   cryobench run                    run it; --set train.epochs=5 changes a value for one command
# The values are the paper's, which suit a GPU. For a CPU, see the notes beside them.

store: runs                      # where everything that is computed goes; or s3://bucket/prefix
recipe: paper                    # or fair, which removes the paper's biases
device: auto                     # or cpu, cuda, cuda:1, mps

grid:
  datasets: [melt_ponds]         # built in (cryobench list datasets), or declared below
  encoders: [unet, "timm:resnet18.a1_in1k"]   # cryobench list encoders
  protocols: [frozen]            # any of frozen, few_shot, finetune, lr_search, lora
  seeds: [234]                   # three or more show how much of a gap is chance

train:
  epochs: 80                     # an epoch is one crop of each tile, so small datasets need more
  batch_size: 8
  lr: 1e-4
  eval_interval: 5               # epochs between validations
  crop: null                     # null: whole tiles for U-Net, else the encoder's size. CPU: 128

few_shot:
  fractions: [0.1]

lr_search:
  rates: [1e-2, 1e-3, 1e-4, 1e-5]   # our choice: the paper does not give its grid

model:
  head: upernet                  # or linear, light, unet
  decoder_channels: 512          # CPU: 64
  unet_width: 64                 # CPU: 8

datasets:                        # your own; add the name to grid.datasets too
  # lakes:
  #   images: "data/lakes/{split}/images/*.tif"     # what * matches is the stem
  #   masks: "data/lakes/{split}/masks/{stem}.tif"  # {split} is optional: missing splits are cut
  #   bands: [B4, B3, B2]                           # in the file's order
  #   classes: {land: 0, lake: 255}                 # name: value in the mask files
  #   ignore: [128]                                 # optional: mask values that are not scored
  #   group: "^([^_]+)_"                            # optional: what must not straddle splits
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
