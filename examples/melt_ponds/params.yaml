# Real imagery on a laptop: a narrow U-Net against a frozen ResNet-18, with three seeds.
#   cryobench data add melt_ponds --params examples/melt_ponds/params.yaml
#   cryobench run examples/melt_ponds/params.yaml
store: runs
grid:
  datasets: [melt_ponds]
  encoders: [unet, "timm:resnet18.a1_in1k"]
  protocols: [frozen]
  seeds: [0, 1, 2]
# Ten training images make an epoch of two steps, hence the many epochs.
train: {epochs: 400, batch_size: 4, lr: 1e-3, eval_interval: 20, crop: 128}
model: {decoder_channels: 64, unet_width: 8}
