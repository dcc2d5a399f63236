# The study of the store beside this file. make_905d037.py made both, with that commit's code.
store: store
device: cpu
recipe: best
grid:
  datasets: [lakes]
  encoders: [unet, patches]
  protocols: [finetune, probe]
  seeds: [0]
train: {steps: 120}
probe: {steps: 60, rates: [1e-1, 1e-2]}
model: {unet_width: 3}
datasets:
  lakes:
    images: "data/train/images/*.tif"
    masks: "data/train/masks/{stem}.tif"
    bands: [B2, B3, B4, B8, B11, B12]
    classes: {land: 0, lake: 1}
    split: {folds: 3}
