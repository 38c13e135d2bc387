"""Fetch a named set once. Only whole, checked files get a place in the cache."""

import hashlib
import re
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from toughen.data.cache import cache_folder
from toughen.data.readers.benchmarks import BENCHMARKS
from toughen.utils.errors import ToughenError, brief
from toughen.utils.progress import progress_bar

_TIMEOUT_SECONDS = 60
_MAX_BYTES = 1 << 30  # four times the largest file
_HUB_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)((?:/\w[\w.-]*)*)/?")


def _download(url: str, md5: str, target: Path, progress: bool) -> None:
    checksum = hashlib.md5(usedforsecurity=False)
    with (
        urlopen(url, timeout=_TIMEOUT_SECONDS) as response,
        target.open("wb") as file,
        progress_bar(f"Downloading {target.name}", response.length or _MAX_BYTES, progress) as advance,
    ):
        while file.tell() < _MAX_BYTES and (chunk := response.read(1 << 16)):
            file.write(chunk)
            checksum.update(chunk)
            advance(len(chunk))
    if checksum.hexdigest() != md5:
        raise OSError("the file is cut short or is not the published one")


def fetch(name: str, progress: bool) -> Path:
    """Return the folder of a benchmark's files, downloading them if the cache lacks them."""
    benchmark = BENCHMARKS[name]
    with cache_folder("downloads", name) as folder:
        complete = folder / "files"
        partial = folder / "partial"
        if not benchmark.find(complete):
            for leftover in (complete, partial):
                shutil.rmtree(leftover, ignore_errors=True)
            partial.mkdir()
            try:
                for file, md5 in benchmark.files.items():
                    url = benchmark.address + file
                    _download(url, md5, partial / file, progress)
                    if file.endswith((".tar.gz", ".zip")):
                        shutil.unpack_archive(partial / file, partial)
                        (partial / file).unlink()
                partial.rename(complete)
            except (OSError, HTTPException) as error:
                raise ToughenError(
                    f"{url} could not be downloaded ({brief(error)}); try again, or fetch and unpack the set "
                    f"yourself and use {name}:FOLDER."
                ) from None
            finally:
                shutil.rmtree(partial, ignore_errors=True)
        return benchmark.find(complete) or complete


def fetch_from_hub(name: str) -> Path:
    """Return the folder of a Hub set's Parquet files. The Hub's client caches and checks them."""
    from huggingface_hub import snapshot_download

    match = _HUB_NAME.fullmatch(name)
    if match is None:
        raise ToughenError(f"{name} does not name a set on the Hugging Face Hub; write hf:OWNER/NAME.")
    repository = match[1]
    subfolder = match[2].strip("/")
    # The Hub keeps a Parquet copy of the sets that were uploaded in other formats.
    for revision in ("main", "refs/convert/parquet"):
        try:
            pattern = f"{subfolder}/*.parquet".lstrip("/")
            folder = Path(
                snapshot_download(repository, repo_type="dataset", revision=revision, allow_patterns=pattern)
            )
        except Exception as error:  # the client raises its HTTP library's errors too
            raise ToughenError(
                f"{name} could not be downloaded as Parquet ({brief(error)}); check the name and the "
                "connection, and log in with `hf auth login` if the set is private."
            ) from None
        if any((folder / subfolder).rglob("*.parquet")):
            return folder / subfolder
    raise ToughenError(f"{name} has no Parquet files; download it yourself, and name its folder.")
