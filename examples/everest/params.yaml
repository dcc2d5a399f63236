# One Landsat 7 scene in two files, labelled by glacier outlines in another coordinate system.
# docs/results.md says where to get the files.
store: runs
grid:
  datasets: [everest]
  encoders: [unet, "timm:resnet18.a1_in1k"]
  seeds: [0]
train: {epochs: 150, batch_size: 4, lr: 1e-3, eval_interval: 10, crop: 96}
model: {decoder_channels: 64, unet_width: 8}
datasets:
  everest:
    images: ["data/everest/*_RGB.tif", "data/everest/{stem}_B4.tif"]
    masks: data/everest/15_rgi60_glacier_outlines.gpkg
    # Landsat 7's band 4 is near infrared.
    bands: [red, green, blue, nir]
    classes: {other: 0, glacier: 1}
