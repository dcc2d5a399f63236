"""Get a checkpoint from its publisher."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cryobench.core.errors import WeightsError
from cryobench.core.progress import log
from cryobench.models.encoders.declaration import Weights
from cryobench.storage.cache import cache_folder
from cryobench.storage.downloads import DownloadError, discard, download


@contextmanager
def published(name: str, weights: Weights) -> Iterator[Path]:
    """The file, for as long as the block runs. Every failure says how to get it by hand."""
    by_hand = (
        f"get {weights.file} from {weights.source} and run "
        f"`cryobench weights fetch {name} --from FILE`"
    )
    if not (weights.hub or weights.url):
        raise WeightsError(f"the weights of {name} can only be downloaded by hand: {by_hand}")
    log.info("fetching the weights of %s from %s", name, weights.source)
    try:
        if weights.hub:
            path = from_hub(weights)
        else:
            path = download(weights.url, cache_folder() / "downloads", weights.file)
    except DownloadError as error:
        raise WeightsError(
            f"the weights of {name} could not be downloaded: {error}. Run again later, or {by_hand}"
        ) from error

    try:
        yield path
    except WeightsError as error:
        _release(weights, path)
        raise WeightsError(f"{error}. Otherwise, {by_hand}") from error
    _release(weights, path)


def _release(weights: Weights, path: Path) -> None:
    # The Hub's cache is shared with other programs, and is theirs to keep.
    if not weights.hub:
        discard(path)


def from_hub(weights: Weights) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    for file in filter(None, (weights.file, weights.fallback_file)):
        try:
            return Path(hf_hub_download(weights.hub, file, revision=weights.revision or None))
        except RemoteEntryNotFoundError:
            continue
        # The Hub's client lets the errors of its HTTP library through.
        except Exception as error:
            cause = str(error).strip().split("\n")[0].split(". ")[0].rstrip(".")
            raise DownloadError(cause or type(error).__name__) from error
    raise DownloadError(f"{weights.hub} has no {weights.file}")
