"""Labelled arrays: NetCDF, Zarr and xarray's own objects."""
