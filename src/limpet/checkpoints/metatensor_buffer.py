"""The metatensor maps in which metatrain keeps offsets and scales: zips of .npy files."""

import io
import zipfile
import zlib

import numpy as np
import torch
from torch import Tensor

from limpet.errors import ModelError

MAX_BYTES = 2**20  # one number per element takes about 2 kB


def read_column(buffer: Tensor, name: str) -> dict[int, float]:
    """Sample label to value, for a map of one block with one number per sample."""
    try:
        if buffer.dtype != torch.uint8 or buffer.numel() > MAX_BYTES:
            raise ValueError("not a small byte buffer")
        with zipfile.ZipFile(io.BytesIO(buffer.numpy().tobytes())) as archive:
            if "blocks/1/values.npy" in archive.namelist():
                raise ValueError("several blocks")
            labels = _read_array(archive, "blocks/0/samples.npy", "i")
            values = _read_array(archive, "blocks/0/values.npy", "f")
        return dict(zip(labels.tolist(), values.tolist(), strict=True))
    except (ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError(f"{name!r} is not a readable table of one number per row") from error


def _read_array(archive: zipfile.ZipFile, member: str, kind: str) -> np.ndarray:
    """A flat array, sized by the bytes that are there and not by what its header claims."""
    with archive.open(member) as stream:
        data = io.BytesIO(stream.read(MAX_BYTES))
    major, _ = np.lib.format.read_magic(data)
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if major == 1 else formats.read_array_header_2_0
    try:
        dtype = read_header(data)[2]
    except Exception as error:  # NumPy lets errors of Python's tokenizer and parser through
        raise ValueError("damaged header") from error
    if dtype.names is not None and len(dtype.names) == 1:  # labels are records of named columns
        dtype = dtype[0]
    if dtype.kind != kind:
        raise ValueError("wrong type")
    return np.frombuffer(data.read(), dtype)
