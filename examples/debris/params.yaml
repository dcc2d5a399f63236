# Does terrain help to map debris on glaciers? The same files are read with it and without it.
# The images and labels are Saurabh Kaushik's, from Sample_data at commit 72c073d (no licence stated) of
# https://github.com/Sk-2103/Automated-mapping-of-debris-covered-glaciers-using-deep-learning-and-multisource-remote-sensing-data
# Save image<N>.tif and label<N>.tif as tile<NNN>.tif in data/debris/images and data/debris/masks,
# for the 14 numbers below. The bands' names are inferred from their values and the paper's abstract.
# The regions were assigned by a model, from the coordinates.
store: runs
recipe: best
grid:
  datasets: [no_terrain, terrain]
  encoders: [forest]
  seeds: [0]
datasets:
  terrain: &debris
    images: data/debris/images/*.tif
    masks: data/debris/masks/{stem}.tif
    bands: [blue, green, red, nir, swir1, thermal, coherence, slope, elevation]
    classes: {other: 0, debris: 1}
    group:
      zanskar_north: [tile100, tile104]
      zanskar_south: [tile107, tile113, tile114, tile115]
      north_of_rolwaling: [tile125, tile126]
      khumbu: [tile151, tile155, tile157]
      east: [tile163, tile170, tile003]
    split: {folds: 5}
  no_terrain:
    <<: *debris
    omit: [slope, elevation]
