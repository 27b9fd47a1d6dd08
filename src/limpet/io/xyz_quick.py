"""A quick parser for the extended XYZ that large data sets are written in.

It takes key=value pairs without escapes, and a column of elements followed by real numbers. For
anything else, faults included, it returns None and ASE decides. The tests hold the two equal.
"""

import re
from copy import copy
from functools import lru_cache
from typing import Any

import numpy as np
from ase.calculators.calculator import all_properties
from ase.data import atomic_numbers
from ase.io.extxyz import (
    REV_PROPERTY_NAME_MAP,
    SPECIAL_3_3_KEYS,
    key_val_str_to_dict,
    per_config_properties,
)

from limpet.io.frame import Frame

_PAIR = re.compile(
    r'([A-Za-z_][\w:.-]*)=(?:"([\w:.+/-][\w:.+/ -]*)"|([\w:.+/-]+))(?:\s+|$)', re.ASCII
)
_COLUMNS = re.compile(r"species:S:1:pos:R:3((?::[A-Za-z_]\w*:R:[1-9]\d?)*)", re.ASCII)
# These columns have a meaning of their own, or need a check.
_SPECIAL_COLUMNS = {"positions", "numbers", "symbols", "initial_charges", "move_mask", "occupancy"}
_SPELLINGS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc", "uid": None}
_PER_FRAME = frozenset(per_config_properties)
_VOIGT = np.array([0, 4, 8, 7, 6, 3])  # the upper triangle, in Fortran's order


def parse_quickly(lines: list[str]) -> Frame | None:
    """The frame in `lines`, which are its count, its comment and its atoms."""
    try:
        return _parse(lines)
    except (ValueError, KeyError, OverflowError):
        return None


def _parse(lines: list[str]) -> Frame | None:
    size = len(lines) - 2
    pieces = _PAIR.split(lines[1].strip())  # what no pair took, then a key and two forms of value
    if not size or size != int(lines[0]) or any(pieces[::4]):
        return None
    keys = tuple(pieces[1::4])
    if not _ordinary(keys):
        return None
    texts = {
        key: quoted or bare
        for key, quoted, bare in zip(keys, pieces[2::4], pieces[3::4], strict=True)
    }
    columns, width = _columns(texts.pop("Properties"))

    words = " ".join(lines[2:]).split()
    if len(words) != size * (width + 1):
        return None
    numbers = np.array([atomic_numbers[symbol] for symbol in words[:: width + 1]])
    del words[:: width + 1]
    table = np.fromiter(map(float, words), np.float64, len(words)).reshape(size, width)

    results: dict[str, Any] = {}
    arrays: dict[str, Any] = {}
    info = {}
    for name, span, is_result in columns:
        (results if is_result else arrays)[name] = table[:, span]
    for key, text in texts.items():
        value = _value(text)
        if key in SPECIAL_3_3_KEYS:
            if getattr(value, "shape", None) != (9,):
                return None
            value = value[_VOIGT] if key == "stress" else value.reshape((3, 3), order="F")
        if key not in _PER_FRAME:
            info[key] = value
        elif isinstance(value, np.number | np.ndarray):
            results[key] = value
        else:
            return None

    pbc = info.pop("pbc", ["Lattice" in info] * 3)
    if not isinstance(pbc, list) or len(pbc) != 3:
        return None
    cell = info.pop("Lattice").T.astype(np.float64) if "Lattice" in info else np.zeros((3, 3))
    return Frame(numbers, table[:, :3], cell, np.array(pbc), results, info, arrays)


@lru_cache(maxsize=256)
def _ordinary(keys: tuple[str, ...]) -> bool:
    return "ase_constraints" not in keys and all(
        _SPELLINGS.get(key.lower(), key) == key for key in keys
    )


@lru_cache(maxsize=256)
def _columns(properties: str) -> tuple[list[tuple[str, slice | int, bool]], int]:
    """For each array after the positions: its name, its columns and whether it is a result."""
    if not (match := _COLUMNS.fullmatch(properties)):
        raise ValueError(properties)
    fields = match[1].split(":")[1:]
    columns: list[tuple[str, slice | int, bool]] = []
    taken, width = set(_SPECIAL_COLUMNS), 3
    for field, count in zip(fields[::3], map(int, fields[2::3]), strict=True):
        name = REV_PROPERTY_NAME_MAP.get(field, field)
        if name in taken:
            raise ValueError(properties)
        taken.add(name)
        span = width if count == 1 else slice(width, width + count)
        columns.append((name, span, name in all_properties))
        width += count
    return columns, width


def _value(text: str) -> Any:
    if text.isdecimal():
        return np.int64(text)
    if "." in text:  # so ASE would not take them for integers
        try:
            values = list(map(float, text.split()))
            return np.float64(values[0]) if len(values) == 1 else np.array(values)
        except ValueError:
            pass
    return copy(_ask_ase(text))


@lru_cache(maxsize=4096)
def _ask_ase(text: str) -> Any:
    """Words and flags, which mostly repeat from frame to frame."""
    return key_val_str_to_dict(f'key="{text}"')["key"]
