"""Open a model file of either kind, told apart by content, and check what comes out."""

import zipfile
from pathlib import Path

from limpet.checkpoints.validation import check_model
from limpet.errors import ModelError
from limpet.network.model import Model

MAX_FILE_BYTES = 32 * 2**30


def read_model(path: Path) -> Model:
    """The model exactly as the file has it. Every `ModelError` names the file."""
    try:
        model = _read(path)
        check_model(model)
    except ModelError as error:
        raise ModelError(f"cannot load {path}: {error}") from error.__cause__
    except OSError as error:
        raise ModelError(f"cannot load {path}: {error.strerror or error}") from error
    return model


def _read(path: Path) -> Model:
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise ModelError(f"it is over the limit of {MAX_FILE_BYTES // 2**30} GiB")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"PK\x03\x04"):
        return _read_checkpoint(path, size)
    if start[8:9] == b"{":  # after the header's length
        from limpet.checkpoints.model_file import read_model_file

        return read_model_file(path)
    if not start:
        raise ModelError("it is empty")
    if start.startswith(b"version https://git-lfs"):
        raise ModelError("it is a Git LFS pointer; fetch the file itself with `git lfs pull`")
    if start.startswith(b"\x80"):
        raise ModelError("it is a bare pickle, not a metatrain checkpoint; nothing was executed")
    raise ModelError("it is neither a metatrain .ckpt nor a limpet .safetensors file")


def _read_checkpoint(path: Path, size: int) -> Model:
    from limpet.checkpoints.metatrain import import_checkpoint
    from limpet.checkpoints.torch_archive import TorchArchive

    try:
        with zipfile.ZipFile(path) as archive:
            return import_checkpoint(TorchArchive(archive, size))
    except (zipfile.BadZipFile, EOFError, UnicodeDecodeError, NotImplementedError) as error:
        raise ModelError("it is truncated or damaged; copy or download it again") from error
