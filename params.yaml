# The paper's whole grid. Relative paths start at this file's folder.
#   cryobench plan    see what would run
#   cryobench run     run it; this grid needs a GPU
# To start a smaller study of your own, use `cryobench init`.

store: runs                      # where everything that is computed goes; or s3://bucket/prefix
recipe: paper                    # or fair
device: auto                     # or cpu, cuda, cuda:1, mps

grid:
  datasets: [gsdd, glid, glb, sicd, caffe, shelf_bench]   # get each with `cryobench data add`
  encoders:                      # cryobench list encoders
    [unet, vit, croma, dofa, gfm_swin, prithvi, remoteclip, satlasnet, scale_mae, spectralgpt,
     s12_moco, s12_dino, s12_mae, s12_data2vec, terramind]
  protocols: [frozen, few_shot, finetune, lr_search]
  seeds: [234]                   # three or more show how much of a gap is chance

train:
  epochs: 80                     # an epoch is one crop of each tile, so small datasets need more
  batch_size: 8
  lr: 1e-4
  eval_interval: 5               # epochs between validations
  crop: null                     # null: whole tiles for U-Net, else the encoder's size

few_shot:
  fractions: [0.1]

lr_search:
  rates: [1e-2, 1e-3, 1e-4, 1e-5]   # our choice: the paper does not give its grid

model:
  decoder_channels: 512
  unet_width: 64

datasets:                        # your own; add the name to grid.datasets too
  # lakes:
  #   images: "data/lakes/{split}/images/*.tif"     # what * matches is the stem
  #   masks: "data/lakes/{split}/masks/{stem}.tif"  # {split} is optional: missing splits are cut
  #   bands: [B4, B3, B2]                           # in the file's order
  #   classes: {land: 0, lake: 255}                 # name: value in the mask files
  #   ignore: [128]                                 # optional: mask values that are not scored
  #   group: "^([^_]+)_"                            # optional: what must not straddle splits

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
