# Does terrain help to map debris on glaciers? The same files are read with it and without it.
# docs/layers.md says where to get them.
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
