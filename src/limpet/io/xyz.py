"""Reading plain and extended XYZ, one frame at a time.

ASE parses each frame. The frames are found here, because ASE indexes the whole file first and
stops without a word at the first blank line.
"""

import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from ase import Atoms
from ase.constraints import dict2constraint
from ase.io.extxyz import key_val_str_to_dict, read_extxyz
from ase.stress import voigt_6_to_full_3x3_stress

from limpet.errors import LimpetError
from limpet.io.frame import check_atom_count

# Holds the constraints that the move_mask column cannot express.
CONSTRAINTS_KEY = "ase_constraints"

_RESERVED_KEYS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_RESERVED = re.compile(r"(?<!\S)(lattice|properties|pbc)(?=\s*=)", re.IGNORECASE)
_PROPERTIES = re.compile(r'(?<!\S)properties\s*=\s*"?([^\s"]+)', re.IGNORECASE)
# ASE knows these columns in one spelling. With `Pos`, it would put every atom at the origin.
_KNOWN_COLUMNS = ("species", "pos", "positions", "move_mask", "initial_magmoms")
_LOGICALS = {"t": "T", "true": "T", "1": "T", "f": "F", "false": "F", "0": "F"}
_EMPTY_VALUE = re.compile(r'=""(?!\S)')
_SIX_NUMBERS = re.compile(r'(?<!\S)(stress|virial)="\s*((?:[^\s"]+\s+){5}[^\s"]+)\s*"')


def split_frames(file: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """The number of each frame's first line, and its lines."""
    lines = iter(file)
    number = 1
    line = next(lines, "")
    while line:
        if not line.strip():
            number += 1
            line = next(lines, "")
            continue
        if not line.strip().isdecimal():
            raise LimpetError(
                f"line {number} should give the number of atoms, but is {line.strip()[:60]!r}"
            )
        check_atom_count(count := int(line))
        frame = [line, *islice(lines, count + 1)]
        if len(frame) < count + 2:
            raise LimpetError(f"the file is cut off after {len(frame[2:])} of {count} atoms")
        if not frame[-1].endswith("\n"):
            check_last_number(frame[2:])
        while (line := next(lines, "")).lstrip().startswith("VEC"):
            frame.append(line)
        yield number, frame
        number += len(frame)


def check_last_number(rows: list[str]) -> None:
    """Raise if an unterminated table ends inside a number, as far as fixed decimals can show it."""
    *others, last = [len(row.split()[-1].partition(".")[2]) for row in rows if row.strip()] or [0]
    if len(set(others)) == 1 and others[0] >= 6 and last < others[0]:
        raise LimpetError(
            "the file seems cut off inside its last number; if it is whole, end it with a new line"
        )


def parse_frame(number: int, lines: list[str]) -> Atoms:
    """The structure in `lines`, which begin at line `number` of their file."""
    try:
        text = io.StringIO("".join(_spell_columns(number, lines)))
        atoms = next(read_extxyz(text, index=0, properties_parser=_parse_comment))
    except (ValueError, KeyError, IndexError, OSError) as error:
        raise LimpetError(_explain(error, number, lines)) from error
    if CONSTRAINTS_KEY in atoms.info:
        atoms.constraints += [dict2constraint(item) for item in atoms.info.pop(CONSTRAINTS_KEY)]
    return atoms


def _spell_columns(number: int, lines: list[str]) -> list[str]:
    """With the columns' names and types, and the logical values, as ASE needs them."""
    if not (match := _PROPERTIES.search(lines[1])):
        return lines
    fields = match[1].split(":")
    fields[::3] = [x.lower() if x.lower() in _KNOWN_COLUMNS else x for x in fields[::3]]
    fields[1::3] = [kind.upper() for kind in fields[1::3]]
    if not {"pos", "positions"} & set(fields[::3]):
        raise LimpetError(f"line {number + 1}: Properties has no column of positions (pos:R:3)")
    comment = lines[1][: match.start(1)] + ":".join(fields) + lines[1][match.end(1) :]
    rows, column = lines[2:], 0
    for kind, width in zip(fields[1::3], map(int, fields[2::3]), strict=False):
        if kind == "L":  # ASE takes any other word than T or True for false
            span = slice(column, column + width)
            rows = [_spell_logicals(row, span, at) for at, row in enumerate(rows, number + 2)]
        column += width
    return [lines[0], comment, *rows]


def _spell_logicals(row: str, span: slice, number: int) -> str:
    words = row.split()
    try:
        words[span] = [_LOGICALS[word.lower().strip(".")] for word in words[span]]
    except KeyError as error:
        raise LimpetError(f"line {number}: {error} is neither T nor F") from None
    return " ".join(words) + "\n"


def _parse_comment(line: str) -> dict[str, Any]:
    if "=" not in line:
        return {"comment": line}
    # ASE would read `lattice=` as a molecule, let `key=""` swallow the next key, and refuse Voigt.
    text = _RESERVED.sub(lambda match: _RESERVED_KEYS[match[1].lower()], line)
    text = _EMPTY_VALUE.sub(lambda _: r'="_JSON \"\""', text)
    info = key_val_str_to_dict(_SIX_NUMBERS.sub(_expand_voigt, text))
    if "Properties" in info or "Lattice" in info:
        return info
    # In free text every bare word would become a flag, and "charge 0" would mean charge=True.
    assigned = set(re.findall(r"([^\s=]+)\s*=", text))
    kept = {key: value for key, value in info.items() if key in assigned}
    return info if len(kept) == len(info) else {"comment": line, **kept}


def _expand_voigt(match: re.Match[str]) -> str:
    matrix = voigt_6_to_full_3x3_stress([float(word) for word in match[2].split()])
    return f'{match[1]}="{" ".join(map(str, matrix.flat))}"'


def _explain(error: Exception, number: int, lines: list[str]) -> str:
    """Find the line at fault, which ASE's errors leave out."""
    properties = _PROPERTIES.search(lines[1])
    width = sum(map(int, re.findall(r":[SRIL]:(\d+)", properties[1]))) if properties else 4
    quoted = re.search(r"'(.+)'$", str(error))
    for offset, line in enumerate(lines[2:], number + 2):
        words = line.split()
        if len(words) < width:
            hint = "" if line.endswith("\n") else "; the file is cut off"
            return f"line {offset} has {len(words)} of {width} columns{hint}"
        if quoted and quoted[1].lower() in map(str.lower, words):
            kind = "an element" if isinstance(error, KeyError) else "a valid number"
            return f"line {offset}: {quoted[1]!r} is not {kind}"
    return f"line {number + 1}: {error}"
