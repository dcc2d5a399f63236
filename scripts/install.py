"""Install cryobench into the running environment, at the pinned versions. `make install` calls it.

uv does the work, since pip takes minutes over it. uv reads none of pip's configuration, so the
settings that say where packages come from are handed over.
"""

import ast
import subprocess
import sys
from collections.abc import Iterator

PIP = [sys.executable, "-m", "pip"]
PINNED = ["--constraint", "constraints.txt"]
# By pip's name and uv's. Each may hold several values.
SOURCES = {
    "index-url": "--default-index",
    "extra-index-url": "--index",
    "find-links": "--find-links",
    "trusted-host": "--allow-insecure-host",
    "cert": "--cert",
}
# A later one overrides an earlier one.
SECTIONS = ("global", "install", ":env:")


def uv_flags(pip_config: str) -> Iterator[str]:
    """From what `pip config list` prints."""
    listed = dict(line.split("=", 1) for line in pip_config.splitlines())
    settings = {
        key.removeprefix(f"{section}."): ast.literal_eval(value)
        for section in SECTIONS
        for key, value in listed.items()
        if key.startswith(f"{section}.")
    }
    for name, flag in SOURCES.items():
        if value := settings.get(name):
            yield from (f"{flag}={one}" for one in ([value] if name == "cert" else value.split()))
    if settings.get("no-index", "").lower() in ("1", "true", "yes", "on"):
        yield "--no-index"


def main() -> None:
    # pip takes a version's newest build from any index, and uv the first index's. Only pyogrio's
    # newest build has the driver that reads a KML's fields.
    subprocess.run([*PIP, "install", "--quiet", "--no-deps", *PINNED, "uv", "pyogrio"], check=True)
    sources = uv_flags(subprocess.check_output([*PIP, "config", "list"], text=True))
    # As pip does, look in every index for the pinned version.
    like_pip = ["--index-strategy=unsafe-first-match", "--compile-bytecode", *sources]
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", sys.executable]
    sys.exit(subprocess.call([*uv, *like_pip, *PINNED, "--editable", ".[dev]"]))


if __name__ == "__main__":
    main()
