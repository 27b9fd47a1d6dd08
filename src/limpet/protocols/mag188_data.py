"""MAG188's files: in the user's folder, or from the Hugging Face hub."""

import os
from dataclasses import dataclass
from pathlib import Path

from limpet.checkpoints.hub import PROBE_SECONDS, hub_cache, why_not_fetched
from limpet.errors import LimpetError
from limpet.io.structures import count_structures, frame_error
from limpet.magnetism.collection_format import (
    CHECKSUMS,
    EXPERIMENTAL,
    FILES,
    PARTS,
    State,
    add_endpoint,
    read_states,
    verify,
)
from limpet.protocols.mag188_card import STATISTICS, Statistics, statistics

REPOSITORY = "kairosmaterial/MAG188"
_NEEDED = [part.endpoints for part in PARTS.values()]


@dataclass(frozen=True)
class Data:
    name: str
    folder: Path
    endpoints: dict[str, list[State]]  # of "exp" and of "sample"
    checked: list[str] | None  # the files whose checksums hold; None without SHA256SUMS
    statistics: Statistics

    @property
    def files(self) -> list[Path]:
        return [self.folder.absolute() / name for name in (*FILES, CHECKSUMS)]

    def path(self, part: str) -> Path:
        return self.folder / PARTS[part].endpoints


def load_data(folder: str | os.PathLike[str] | None = None) -> Data:
    """The set in `folder`, or else MAG188 itself, which is downloaded once."""
    name = REPOSITORY if folder is None else os.fspath(folder)
    folder = (find_cached() or download()) if folder is None else Path(folder)
    if not folder.is_dir():
        fault = f"{folder} is not a folder" if folder.exists() else f"there is no folder {folder}"
        raise LimpetError(f"{fault}; name the one that has {_NEEDED[0]}, or none to download it")
    for file in _NEEDED:
        if not (folder / file).is_file():
            raise LimpetError(f"{folder} does not have MAG188's layout: there is no {file}")
    checked = verify(folder)
    endpoints = {part: _endpoints(folder / PARTS[part].endpoints) for part in PARTS}
    for state in endpoints["exp"]:
        if state.config != EXPERIMENTAL:
            cause = f"its config_id is {state.config}, but EXP has only experimental states"
            raise frame_error(folder / PARTS["exp"].endpoints, state.frame, cause)
    found = statistics(endpoints["exp"], endpoints["sample"])
    for part, files in PARTS.items():
        steps = folder / files.trajectories
        found[f"{part}_frames"] = count_structures(steps) if steps.is_file() else None
    return Data(name, folder, endpoints, checked, {key: found[key] for key in STATISTICS})


def _endpoints(path: Path) -> list[State]:
    states = list(read_states(path))
    seen: dict[str, dict[str, State]] = {}
    for state in states:
        if not state.atoms.info.get("is_endpoint", True):
            cause = "this is a step of a relaxation (is_endpoint=F); only endpoints are scored"
            raise frame_error(path, state.frame, cause)
        add_endpoint(seen, state, path)
    return states


def find_cached() -> Path | None:
    """The newest download that has the endpoints. Touches no network."""
    snapshots = hub_cache() / f"datasets--{REPOSITORY.replace('/', '--')}" / "snapshots"
    try:
        whole = [x for x in snapshots.glob("*") if all((x / name).is_file() for name in _NEEDED)]
        return max(whole, key=lambda path: path.stat().st_mtime, default=None)
    except OSError:  # a cache that we may not read
        return None


def download() -> Path:
    """Fetch the card's files into the Hugging Face cache, and return their folder."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    folders = set()
    try:
        # The download retries for many seconds when there is no network; this asks only once.
        url = hf_hub_url(REPOSITORY, _NEEDED[0], repo_type="dataset")
        get_hf_file_metadata(url, timeout=PROBE_SECONDS)
        # The endpoints come last, so that an interrupted download is not taken for a whole one.
        for name in sorted([CHECKSUMS, *FILES], key=_NEEDED.__contains__):
            try:
                path = hf_hub_download(REPOSITORY, name, repo_type="dataset", cache_dir=hub_cache())
                folders.add(Path(path).parents[name.count("/")])
            except errors.RemoteEntryNotFoundError:
                if name in _NEEDED:
                    raise
    except Exception as error:  # the HTTP library's errors have no base class in common
        raise _unavailable(why_not_fetched(error)) from error
    if len(folders) > 1:
        raise _unavailable("it changed on the hub meanwhile")
    return folders.pop()


def _unavailable(cause: str) -> LimpetError:
    return LimpetError(
        f"MAG188 is not on this machine and could not be downloaded ({cause}). Run "
        f"`hf download {REPOSITORY} --repo-type dataset --local-dir MAG188` elsewhere, copy that "
        "folder here, and name it"
    )
