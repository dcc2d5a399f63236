# A dataset of your own, from settings alone: radar scenes of four glaciers, split by glacier.
# docs/results.md says where to get the files, which go in data/caffe_256/.
store: runs
grid:
  datasets: [caffe_256]
  encoders: [unet, "timm:resnet18.a1_in1k"]
  protocols: [frozen]
  seeds: [0, 1, 2]
train: {epochs: 20, batch_size: 8, lr: 1e-3, eval_interval: 5, crop: 128}
model: {decoder_channels: 64, unet_width: 8}
datasets:
  caffe_256:
    images: "data/caffe_256/sar_256/train/*.png"
    masks: "data/caffe_256/zones_processed_256/train/{stem}_zones.png"
    bands: [SAR]
    classes: {no information: 1, rock: 2, glacier: 3, ocean and melange: 4}
    nodata: []  # the black margins are labelled, as `no information`
    # A glacier's scenes share one footprint, so a split by scene would leak the answer.
    group: "^([^_]+)_"
