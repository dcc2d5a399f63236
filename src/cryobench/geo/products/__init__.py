"""Satellite products as they are downloaded: Landsat, Sentinel-2 and STAC."""
