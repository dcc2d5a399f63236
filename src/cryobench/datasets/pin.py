from cryobench.datasets.manifest import PIN_FILE, pinned_md5  # noqa: F401
