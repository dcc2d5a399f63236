# Five Nepali lakes in Sentinel-1, followed through time. docs/series.md has the commands, and says
# where to get the files.
store: runs
recipe: best
grid:
  datasets: [lakes]
  encoders: [convnext_lite]
  seeds: [0]
train: {steps: 300}
datasets:
  lakes:
    images: data/images/*.tif
    masks: data/masks/*.tif
    bands: [VV]
    classes: {other: 0, lake: 1}
    group: "^[a-z]+"
    split: {by: date}
