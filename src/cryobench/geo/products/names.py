from cryobench.geo.sensors import date_in  # noqa: F401
