# Frozen encoders with their real weights, and one with random ones, on two sets of real imagery.
# docs/results.md says where to get Everest's files, which go in data/everest/, and encoder.pt.
#   cryobench data add melt_ponds
#   cryobench weights fetch galileo_nano --from encoder.pt
#   cryobench run
store: runs
grid:
  datasets: [everest, melt_ponds]
  encoders:
    - galileo_nano
    - galileo_control
    - "hf:facebook/dinov2-small"
    - "timm:resnet18.a1_in1k"
    - unet
  protocols: [frozen]
  seeds: [0, 1, 2]
# Each set has about ten training tiles, so an epoch is two steps. 96 px is Galileo's own size.
train: {epochs: 100, batch_size: 4, lr: 1e-3, eval_interval: 20, crop: 96}
model: {decoder_channels: 64, unet_width: 8}
encoders:
  galileo_control: {base: galileo_nano, weights: random}
datasets:
  everest:
    images: ["data/everest/*_RGB.tif", "data/everest/{stem}_B4.tif"]
    masks: data/everest/15_rgi60_glacier_outlines.gpkg
    bands: [red, green, blue, nir]
    classes: {other: 0, glacier: 1}
