"""Find the file behind a name or path: on disk first, then on the Hugging Face hub."""

import os
from pathlib import Path

from limpet.checkpoints.published import PUBLISHED, Release, parse_name, suggest
from limpet.errors import ModelError

REPOSITORY = "lab-cosmo/upet"
PROBE_SECONDS = 5
STARTER = "starter"
# The small models inside the package.
BUILT_IN = {STARTER: "PBE", "starter-spin": "PBE+U, for NiO and MnO"}


def is_built_in(name_or_path: str | os.PathLike[str]) -> bool:
    return isinstance(name_or_path, str) and name_or_path.lower() in BUILT_IN


def locate(name_or_path: str | os.PathLike[str]) -> tuple[Path, Release | None]:
    """A model's file, downloaded if need be, and its release if it was given by name."""
    if is_built_in(name_or_path):
        return Path(__file__).with_name(f"{str(name_or_path).lower()}.safetensors"), None
    text = os.fspath(name_or_path)
    path = _expand(text)
    try:
        release = parse_name(name_or_path) if isinstance(name_or_path, str) else None
    except ModelError:
        if not _is_file(path):  # a file may well be called pet-mad-s@1.5.0.safetensors
            raise
        release = None
    if release is not None:
        return find_cached(release) or download(release), release
    if _is_file(path):
        return path, None
    if text and os.path.exists(path):  # noqa: PTH110
        raise ModelError(f"cannot load {path}: it is not a regular file")
    raise ModelError(_not_found(text))


def models_folder() -> Path:
    """Where checkpoints that were fetched by hand are looked for."""
    return _folder("LIMPET_MODELS") or _user_cache() / "limpet" / "models"


def find_cached(release: Release) -> Path | None:
    """The file of a release if it is on this machine. Touches no network."""
    # Any snapshot will do, since the version is in the file's name. huggingface_hub's own look-up
    # is slow to import and sees only the latest snapshot.
    snapshots = hub_cache() / f"models--{REPOSITORY.replace('/', '--')}" / "snapshots"
    by_hand = models_folder() / release.filename
    if _is_file(by_hand):
        return by_hand
    try:
        copies = [path for path in snapshots.glob(f"*/models/{release.filename}") if _is_file(path)]
        return max(copies, key=lambda path: path.lstat().st_mtime, default=None)
    except OSError:  # a cache that we may not read
        return None


def download(release: Release) -> Path:
    """Fetch a release into the Hugging Face cache, which upet shares."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

    filename = f"models/{release.filename}"
    url = hf_hub_url(REPOSITORY, filename)
    try:
        # The download retries for many seconds when there is no network; this asks only once.
        get_hf_file_metadata(url, timeout=PROBE_SECONDS)
        return Path(hf_hub_download(REPOSITORY, filename, cache_dir=hub_cache()))
    except errors.RemoteEntryNotFoundError as error:
        known = ", ".join(PUBLISHED[release.name].versions) or "none"
        raise ModelError(
            f"{release.label} is not on the hub: there is no {url} (known versions: {known})"
        ) from error
    except Exception as error:  # the HTTP library's errors have no base class in common
        raise _unavailable(release, url, why_not_fetched(error)) from error


def why_not_fetched(error: Exception) -> str:
    """A few words on an error of huggingface_hub."""
    from huggingface_hub import errors

    wrapped = isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__
    fault = wrapped or error
    if isinstance(fault, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(fault, errors.HfHubHTTPError):
        return f"the server answered {fault.response.status_code}"
    return str(fault).partition("\n")[0] or type(fault).__name__


def _unavailable(release: Release, url: str, cause: str) -> ModelError:
    return ModelError(
        f"{release.label} is not on this machine and could not be downloaded ({cause}). "
        f"Download {url} elsewhere and save it as {models_folder() / release.filename} - or, "
        f"only to try limpet out, use the model {STARTER}"
    )


def _not_found(text: str) -> str:
    if "/" in text or os.sep in text or text.endswith((".ckpt", ".safetensors", ".pt")):
        return f"there is no model file {text}"
    return f"{text!r} is neither a file nor a published model; {suggest(text)}"


def hub_cache() -> Path:
    """The folder that huggingface_hub documents as its cache."""
    home = _folder("HF_HOME") or _user_cache() / "huggingface"
    return _folder("HF_HUB_CACHE") or _folder("HUGGINGFACE_HUB_CACHE") or home / "hub"


def _user_cache() -> Path:
    return _folder("XDG_CACHE_HOME") or _expand("~/.cache")


def _folder(variable: str) -> Path | None:
    value = os.environ.get(variable)
    return _expand(os.path.expandvars(value)) if value else None


# Unlike pathlib's, these two never raise: not without a home folder, nor for a forbidden path.
def _expand(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113
