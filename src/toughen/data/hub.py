"""Fetch sets from the Hugging Face Hub. Its client retries, resumes, checks and caches the files."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from huggingface_hub import HfApi, get_cached_repo_tree
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RevisionNotFoundError,
    RevisionResolutionError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from toughen.data.file_tree import has_image_suffix
from toughen.data.index import split_of_file
from toughen.data.readers.table_files import TABLE_SUFFIXES
from toughen.utils.errors import ToughenError, brief

_HUB_NAME = re.compile(r"hf:([\w.-]+/[\w.-]+)((?:/\w[\w.-]*)*)/?(?:@([\w./-]+))?")
_CONVERSION = "refs/convert/parquet"  # the Hub's Parquet copy of a public set that was uploaded in another format
_MIN_IMAGE_FILES = 10  # fewer are the pictures of a README


class Snapshot(NamedTuple):
    """A set's files in the Hub's cache."""

    folder: Path
    commit: str


class _Listing(NamedTuple):
    commit: str
    files: list[str]

    @property
    def shards(self) -> list[str]:
        """The Parquet files of the splits that are used."""
        shards = [
            file for file in self.files if file.endswith(".parquet") and PurePosixPath(file).stem != "metadata"
        ]
        return list(filter(split_of_file, shards)) or shards


def fetch_files(repository: str, patterns: Sequence[str], progress: bool, fix: str) -> Path:
    """Return the folder of a repository's files that fit the patterns. If they are cached, nothing is asked."""
    with suppress(LocalEntryNotFoundError):
        folder = _download(repository, "main", patterns, progress, cached_only=True)
        if all(any(folder.glob(pattern)) for pattern in patterns):  # another program may have fetched just some
            return folder
    with _naming_failure(repository, fix):
        return _download(repository, "main", patterns, progress)


def fetch_set(name: str, progress: bool, commit: str | None = None) -> Snapshot:
    """Return a set's own Parquet files, or else the Hub's conversion of it, or else its image files.

    Args:
        name: hf:OWNER/NAME, and then /FOLDER or @REVISION if need be.
        progress: Whether to show progress bars.
        commit: The one that a run was trained on, in place of the latest.
    """
    match = _HUB_NAME.fullmatch(name)
    if match is None:
        raise ToughenError(f"{name} does not name a set on the Hugging Face Hub; write hf:OWNER/NAME.")
    repository = match[1]
    subfolder = match[2].strip("/")
    fix = "check the name and the connection, and log in with `hf auth login` if the set is private"
    with _naming_failure(name, fix):
        chosen, patterns = _choose_files(name, repository, subfolder, commit or match[3])
        return Snapshot(_download(repository, chosen, patterns, progress) / subfolder, chosen)


def _choose_files(name: str, repository: str, subfolder: str, revision: str | None) -> tuple[str, list[str]]:
    """Return the commit to download from, and the patterns of its files."""
    converted = None
    try:
        uploaded = _list_files(repository, revision or "main", subfolder)
    except Exception:
        # Offline, a set that was only ever fetched as a conversion has no list of its own files.
        converted = None if revision else _list_conversion(repository, subfolder)
        if converted is None:
            raise
        uploaded = _Listing("", [])
    if not uploaded.shards and revision is None:
        converted = converted or _list_conversion(repository, subfolder)

    for listing in (uploaded, converted):
        if listing and listing.shards and not _is_partial(listing):
            _require_one_set(name, repository, listing)
            return listing.commit, [glob.escape(shard) for shard in listing.shards]
    images = list(filter(has_image_suffix, uploaded.files))
    if len(images) >= _MIN_IMAGE_FILES:
        suffixes = {PurePosixPath(image).suffix for image in images} | {*TABLE_SUFFIXES, ".parquet"}
        return uploaded.commit, [f"{subfolder}/*{suffix}".lstrip("/") for suffix in sorted(suffixes)]
    problem = "has no Parquet files or images"
    if converted and converted.shards:
        problem = "is so large that the Hub has converted only its first part"
    raise ToughenError(
        f"{name} {problem}; get it with `hf download {repository} --repo-type dataset --local-dir FOLDER`, "
        "unpack any archives, and name that folder."
    )


def _list_files(repository: str, revision: str, subfolder: str) -> _Listing:
    commit = HfApi().resolve_revision(repository, repo_type="dataset", revision=revision).resolved
    try:
        files = [file.path for file in get_cached_repo_tree(repository, repo_type="dataset", revision=commit)]
    except CachedRepoTreeNotFoundError:
        files = HfApi().list_repo_files(repository, repo_type="dataset", revision=commit)
    return _Listing(commit, [file for file in files if not subfolder or file.startswith(f"{subfolder}/")])


def _list_conversion(repository: str, subfolder: str) -> _Listing | None:
    try:
        return _list_files(repository, _CONVERSION, subfolder)
    except RevisionNotFoundError, RevisionResolutionError, OfflineModeIsEnabled:
        return None


def _is_partial(listing: _Listing) -> bool:
    """Return whether the Hub has converted only the start of a split, as it does with large sets."""
    return any(PurePosixPath(shard).parent.name.startswith("partial") for shard in listing.shards)


def _require_one_set(name: str, repository: str, listing: _Listing) -> None:
    """Refuse a repository of several sets before all of them are downloaded."""
    folder_by_split: dict[str | None, PurePosixPath] = {}
    for shard in listing.shards:
        folder = PurePosixPath(shard).parent
        first = folder_by_split.setdefault(split_of_file(shard), folder)
        if first != folder:
            own_folder = first if split_of_file(first.name) is None else first.parent
            raise ToughenError(f"{name} holds several data sets; name one, such as hf:{repository}/{own_folder}.")


def _download(
    repository: str, revision: str, patterns: Sequence[str], progress: bool, cached_only: bool = False
) -> Path:
    with nullcontext() if progress else disable_progress_bars():
        folder = HfApi().snapshot_download(
            repository,
            repo_type="dataset",
            revision=revision,
            allow_patterns=list(patterns),
            local_files_only=cached_only,
        )
    return Path(folder)


@contextmanager
def _naming_failure(name: str, fix: str) -> Iterator[None]:
    try:
        yield
    except ToughenError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors too
        raise ToughenError(f"{name} could not be downloaded ({brief(error)}); {fix}.") from None
