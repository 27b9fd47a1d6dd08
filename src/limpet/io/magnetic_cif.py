"""Building the whole cell of a magnetic CIF. ASE ignores its symmetry, and so loses atoms."""

import re
from fractions import Fraction
from typing import Any

import numpy as np
from ase import Atoms
from ase.io.cif import CIFBlock

from limpet.errors import LimpetError

_SAME_SITE = 0.05  # Å; coordinates such as 0.333 leave their images this far apart
_TERM = re.compile(r"([+-]?)(\d+/\d+|\d*\.?\d*)\*?([xyz]?)")

Operation = tuple[np.ndarray, np.ndarray, int]  # rotation, translation, and -1 for time reversal


def build_magnetic_cell(block: CIFBlock, majority: bool = False) -> Atoms:
    """Every atom, with the listed moments as `initial_magmoms`: (atoms, 3), Cartesian, in μB.

    With `majority`, a shared or partly filled site gets its commonest species, with that one's
    moment, and `info["disordered"]` says whether there was such a site.
    """
    # The dictionary has been through several spellings, which differ in their dots.
    tags = {tag.replace(".", "_"): as_list(value) for tag, value in block.items()}
    if any("magn_ssg" in tag or "_fourier" in tag for tag in tags):
        raise LimpetError(
            "this magnetic CIF is modulated (incommensurate), so it has no finite cell; "
            "build a commensurate supercell"
        )
    operations = _operations(tags)
    sites = block.get_unsymmetrized_structure()
    if sites.cell.rank < 3:
        raise LimpetError("this magnetic CIF has no cell")
    labels = [str(label) for label in tags.get("_atom_site_label", range(len(sites)))]
    given = tags.get("_atom_site_occupancy", [1] * len(sites))
    shares = np.array([1 if share in ("?", ".") else float(share) for share in given])
    partial = np.abs(shares - 1) > 1e-3
    if partial.any() and not majority:
        site = int(partial.argmax())
        raise LimpetError(
            f"site {labels[site]} has partial occupancy ({given[site]}); build an ordered structure"
        )
    listed = _moments(tags, labels, sites)

    cell, starts = sites.cell.array, sites.get_scaled_positions(wrap=False)
    parents: list[int] = []
    fractions, moments = np.empty((0, 3)), np.empty((0, 3))
    sharing = {site: {site} for site in range(len(sites))}
    for site in sorted(np.flatnonzero(shares > 0).tolist(), key=lambda site: -shares[site]):
        for rotation, translation, reversal in operations:
            fraction = (rotation @ starts[site] + translation) % 1
            moment = np.zeros(3)
            if listed is not None:  # an axial vector, in units of the cell's vectors
                moment = reversal * np.linalg.det(rotation) * (rotation @ listed[site]) @ cell
            apart = np.linalg.norm(((fractions - fraction + 0.5) % 1 - 0.5) @ cell, axis=1)
            if not (same := np.flatnonzero(apart < _SAME_SITE)).size:
                parents.append(site)
                fractions, moments = np.vstack([fractions, fraction]), np.vstack([moments, moment])
            elif (other := parents[same[0]]) != site and partial[site]:
                sharing[other].add(site)
            elif sites.numbers[other] != sites.numbers[site]:
                raise LimpetError(f"sites {labels[other]} and {labels[site]} are on one spot")
            elif np.linalg.norm(moments[same[0]] - moment) > 0.05 + 0.02 * np.linalg.norm(moment):
                raise LimpetError(f"the moment of site {labels[site]} breaks the file's symmetry")
    for site in dict.fromkeys(parents):
        if (filled := shares[list(sharing[site])].sum()) < 0.5:
            raise LimpetError(f"site {labels[site]} is mostly empty (occupancy {filled:.3g})")

    order = np.argsort(parents, kind="stable")  # the file's
    atoms = sites[[parents[index] for index in order]]
    atoms.pbc = True
    atoms.set_scaled_positions(fractions[order])
    if listed is not None:
        atoms.set_initial_magnetic_moments(moments[order].round(10) + 0.0)
    if majority:
        atoms.info["disordered"] = bool(partial[shares > 0].any())
    return atoms


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _operations(tags: dict[str, list[Any]]) -> list[Operation]:
    texts = tags.get("_space_group_symop_magn_operation_xyz")
    if not texts:
        raise LimpetError(
            "this magnetic CIF does not list its symmetry operations "
            "(_space_group_symop_magn_operation.xyz); export it with them"
        )
    centerings = tags.get("_space_group_symop_magn_centering_xyz") or ["x,y,z,+1"]
    operations = [_parse_operation(text) for text in texts]
    return [
        (turn @ rotation, turn @ translation + shift, flip * reversal)
        for turn, shift, flip in map(_parse_operation, centerings)
        for rotation, translation, reversal in operations
    ]


def _parse_operation(text: str) -> Operation:
    """Such as "-x+y,2y+1/2,-z,-1"."""
    fault = LimpetError(f"{text!r} is not a magnetic symmetry operation such as -x,y+1/2,z,+1")
    parts = str(text).lower().replace(" ", "").split(",")
    if len(parts) != 4 or parts[3] not in ("1", "+1", "-1"):
        raise fault
    matrix = np.zeros((3, 4))
    for row, part in enumerate(parts[:3]):
        for term in filter(None, re.split(r"(?=[+-])", part)):
            match = _TERM.fullmatch(term)
            if not match or not (match[2] or match[3]):
                raise fault
            column = "xyz".index(match[3]) if match[3] else 3
            matrix[row, column] += float(Fraction(match[1] + (match[2] or "1")))
    if abs(abs(np.linalg.det(matrix[:, :3])) - 1) > 1e-6:
        raise fault
    return matrix[:, :3], matrix[:, 3], int(parts[3])


def _moments(tags: dict[str, list[Any]], labels: list[str], sites: Atoms) -> np.ndarray | None:
    """(sites, 3), in units of the cell's vectors. Sites that are not listed are not magnetic."""
    if "_atom_site_moment_label" not in tags:
        return None
    components = [tags.get(f"_atom_site_moment_crystalaxis_{axis}", []) for axis in "xyz"]
    if not all(components):
        raise LimpetError("only moments given as _atom_site_moment.crystalaxis_x, _y, _z are read")
    moments = np.zeros((len(sites), 3))
    for label, *moment in zip(tags["_atom_site_moment_label"], *components, strict=True):
        if str(label) not in labels:
            raise LimpetError(f"there is a moment for {label}, but no such site")
        moments[[name == str(label) for name in labels]] = moment
    return moments / sites.cell.lengths()
