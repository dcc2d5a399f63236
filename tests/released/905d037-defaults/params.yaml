# The study of the store beside this file, which leaves all that it can to `best`.
store: store
device: cpu
recipe: best
grid:
  datasets: [lakes]
  encoders: [patches, unet]
  seeds: [0]
model: {unet_width: 2}
datasets:
  lakes:
    images: "data/train/images/*.tif"
    masks: "data/train/masks/{stem}.tif"
    bands: [B2, B3, B4, B8, B11, B12]
    classes: {land: 0, lake: 1}
