from cryobench.geo.assets import is_url  # noqa: F401
