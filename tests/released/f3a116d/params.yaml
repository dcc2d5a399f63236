# The study of the store beside this file. make_f3a116d.py made both, with that commit's code.
store: store
device: cpu
grid:
  datasets: [lakes]
  encoders: [unet, patches, halves]
  protocols: [frozen, few_shot, finetune, lr_search]
  seeds: [0]
train: {epochs: 160, batch_size: 4, lr: 3e-2, eval_interval: 40}
lr_search: {rates: [3e-2]}
model: {unet_width: 3, decoder_channels: 4}
datasets:
  lakes:
    images: "data/{split}/images/*.tif"
    masks: "data/{split}/masks/{stem}.tif"
    bands: [B2, B3, B4, B8, B11, B12]
    classes: {land: 0, lake: 1}
