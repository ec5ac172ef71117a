"""Public files, fetched once and trusted only by checksum."""

import os
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit

from eraselab.errors import BadInput, one_line
from eraselab.files import file_digest, written_aside


def cache_folder() -> Path:
    """`ERASELAB_CACHE`, or else `eraselab` in the user's cache folder."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "eraselab"
    return Path(os.environ.get("ERASELAB_CACHE") or default).expanduser()


def cache_path(url: str) -> Path:
    """Where the file goes. It keeps its own name, so that a user can put it there by hand."""
    return cache_folder() / PurePosixPath(urlsplit(url).path).name


def cached(url: str, sha256: str) -> bool:
    """Whether `fetch` would succeed without the network."""
    path = cache_path(url)
    return path.is_file() and file_digest(path) == sha256.lower()


def fetch(url: str, sha256: str) -> Path:
    """The local copy of a file, downloaded if there is none."""
    path = cache_path(url)
    if cached(url, sha256):
        return path
    if path.exists():  # a user may have put it there, so it is not ours to overwrite
        raise BadInput(f"{path} does not have the SHA-256 {sha256}: delete it, or replace it with {url}")

    import pooch

    remedy = f"fetch it yourself and save it as {path}"
    try:
        with written_aside(path) as aside:
            pooch.HTTPDownloader(timeout=30)(url, aside, None)
            if (found := file_digest(aside)) != sha256.lower():
                raise BadInput(f"{url} arrived with the SHA-256 {found}, not {sha256}: {remedy}")
    except OSError as error:  # the network's errors as well as the disk's
        raise BadInput(f"cannot download {url}: {remedy} ({one_line(error)[:160]})") from error
    return path
