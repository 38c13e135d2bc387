"""The JSON files of a model that lies on the Hugging Face Hub or in a folder."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import RemoteEntryNotFoundError

from toughen.utils.atomic_io import reading
from toughen.utils.errors import ToughenError, brief

CONFIG_FILE = "config.json"


def split_revision(source: str) -> tuple[str, str | None]:
    """Return a folder or OWNER/NAME, and the revision that follows an @."""
    if Path(source).is_absolute():
        return source, None
    repository, _, revision = source.partition("@")
    return repository, revision or None


def read_json(source: str, name: str) -> dict[str, Any] | None:
    """Return a file of OWNER/NAME or of a folder, given by its absolute path. None means that there is none."""
    path = Path(source, name)
    if not path.is_absolute():
        repository, revision = split_revision(source)
        try:
            path = Path(hf_hub_download(repository, name, revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the client's errors, and those of the connection
            raise ToughenError(
                f"The model {source} cannot be fetched from the Hugging Face Hub ({brief(error)}); check its name "
                "and the connection, or run `hf auth login` if it is private."
            ) from None
    if not path.is_file():
        return None
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def read_config(source: str) -> dict[str, Any]:
    """Return the config of a model's folder or repository."""
    config = read_json(source, CONFIG_FILE)
    if config is None:
        raise ToughenError(f"{source} has no {CONFIG_FILE}; name a model that transformers or timm has saved.")
    return config


@contextmanager
def as_folder(files: Mapping[str, Any]) -> Iterator[Path]:
    """Yield a temporary folder with these JSON files, since both libraries read a config from a folder."""
    with TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, Path(name).name).write_text(json.dumps(content), encoding="utf-8")
        yield Path(folder)
