# The study of the store beside this file, which was written in format 1. Never regenerate it.
store: store
grid: {datasets: [lakes], encoders: [unet], protocols: [frozen, few_shot], seeds: [0]}
train: {epochs: 60, batch_size: 4, lr: 3e-2, eval_interval: 30}
model: {unet_width: 2}
datasets:
  lakes:
    images: "data/{split}/images/*.tif"
    masks: "data/{split}/masks/{stem}.tif"
    bands: [B2, B3, B4, B8, B11, B12]
    classes: {land: 0, lake: 1}
