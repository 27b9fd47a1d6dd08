"""Find the file behind a name or path: on disk first, then on the Hugging Face hub."""

import difflib
import os
from pathlib import Path

from limpet.checkpoints.published import PUBLISHED, Release, parse_name
from limpet.errors import ModelError

REPOSITORY = "lab-cosmo/upet"


def locate(name_or_path: str | os.PathLike[str]) -> tuple[Path, Release | None]:
    """A model's file, downloaded if need be, and its release if it was given by name."""
    if isinstance(name_or_path, str) and (release := parse_name(name_or_path)):
        return find_cached(release) or download(release), release
    return Path(name_or_path), None


def find_cached(release: Release) -> Path | None:
    return None


def download(release: Release) -> Path:
    raise ModelError(f"{release.filename} is not cached")
