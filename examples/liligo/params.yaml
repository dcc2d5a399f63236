# Debris on one glacier, from surface temperature and elevation. All around the glacier is NaN.
# The files are the rasters in data/ of https://github.com/cran/glacierSMBM at 586b4bd (GPL), labelled
# by Groos, Mayer, Smiraglia, Diolaiuti and Lambrecht. Save them as GeoTIFF in data/liligo/.
store: runs
grid:
  datasets: [liligo]
  encoders: [unet]
  seeds: [0]
train: {epochs: 150, batch_size: 4, lr: 1e-2, eval_interval: 10}
model: {unet_width: 8}
datasets:
  liligo:
    images: [data/liligo/lst_30m_hourly.tif, data/liligo/srtm_dem_30m.tif]
    masks: data/liligo/debrisMask_30m.tif
    bands: [TIR, ELEVATION]
    classes: {ice and firn: 0, debris: 1}
