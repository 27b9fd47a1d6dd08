"""Reading CIF, refusing the files from which ASE would build the wrong crystal."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from typing import IO

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers
from ase.io.cif import CIFBlock, parse_cif
from scipy.spatial import KDTree

from limpet.errors import LimpetError
from limpet.io.magnetic_cif import as_list, build_magnetic_cell

_MAGNETIC = re.compile(
    r"^\s*_(space_group_symop[._]magn|space_group[._]magn|magnetic_space_group|atom_site_moment)",
    re.IGNORECASE | re.MULTILINE,
)
_LIST = re.compile(r"(?<=\s)\[[-+\d\s./,]*\](?=\s)")
_SAME_SITE = 1e-3  # ASE's tolerance, in each fractional coordinate


def read_cif(file: IO[str]) -> Iterator[Atoms]:
    text = file.read()
    magnetic = is_magnetic(text)
    for block in structure_blocks(text):
        atoms = build_magnetic_cell(block) if magnetic else _build_cell(block)
        check_occupancy(atoms)  # first, as it is the better explanation of a wrong formula
        check_formula(atoms, block)
        yield atoms


def _build_cell(block: CIFBlock) -> Atoms:
    """ASE's result. It compares all pairs of sites, which takes minutes for a large cell in P1."""
    atoms = block.get_unsymmetrized_structure()
    if atoms.cell.rank < 3 or (group := block.get_spacegroup(True)).nsymop > 1:
        return block.get_atoms()
    ((rotation, translation),) = group.get_symop()
    fractions = (atoms.get_scaled_positions() @ rotation.T + translation) % 1 % 1  # -1e-20 % 1 is 1
    distances, _ = KDTree(fractions, boxsize=1).query(fractions, k=2, p=np.inf)
    if distances[:, 1].min() <= _SAME_SITE:
        return block.get_atoms()
    atoms.pbc = True
    atoms.set_scaled_positions(fractions)
    atoms.new_array("spacegroup_kinds", np.arange(len(atoms)))
    atoms.info |= {"spacegroup": group, "unit_cell": "conventional"}
    if (shares := block.get("_atom_site_occupancy")) is not None:
        sites = enumerate(zip(atoms.symbols, as_list(shares), strict=True))
        atoms.info["occupancy"] = {str(index): {symbol: share} for index, (symbol, share) in sites}
    return atoms


def is_magnetic(text: str) -> bool:
    return bool(_MAGNETIC.search(text))


def structure_blocks(text: str) -> Iterator[CIFBlock]:
    if is_magnetic(text):
        # These are CIF 2.0, whose header and lists, such as [0 0 1/2], only make ASE warn.
        text = _LIST.sub("?", text.replace("#\\#CIF_2.0", "#"))
    return filter(CIFBlock.has_structure, map(_spell_elements, parse_cif(io.StringIO(text))))


def _spell_elements(block: CIFBlock) -> CIFBlock:
    """ASE takes a capital and any small letter after it, and so reads NI as nitrogen."""
    tags = dict(block)
    if (kinds := tags.get("_atom_site_type_symbol")) is not None:
        tags["_atom_site_type_symbol"] = [_spelt(str(kind)) for kind in as_list(kinds)]
    else:
        for label in map(str, as_list(tags.get("_atom_site_label", []))):
            # CA1 may be calcium or a carbon. A formula would show up the wrong choice.
            if _spelt(label) != label and not _formula(block):
                raise LimpetError(
                    f"the element of site {label} is unclear; add an _atom_site_type_symbol "
                    f"column, or write {_spelt(label)} if that is meant"
                )
    return CIFBlock(block.name, tags)


def _spelt(word: str) -> str:
    """With the element that it starts with in its usual letter case."""
    if word[:2].capitalize() in atomic_numbers:
        return word[:2].capitalize() + word[2:]
    return word[:1].upper() + word[1:]


def check_occupancy(atoms: Atoms) -> None:
    """Raise for shared or partly filled sites, which ASE fills with their commonest element."""
    sites = atoms.info.get("occupancy")
    for site in sites.values() if isinstance(sites, dict) else ():
        # A CIF writes "?" or "." for the default, which is a full site.
        shares = [1 if share in ("?", ".") else float(share) for share in site.values()]
        if sum(share > 0 for share in shares) > 1 or abs(sum(shares) - 1) > 1e-3:
            found = ", ".join(f"{element} {share}" for element, share in site.items())
            raise LimpetError(f"a site has partial occupancy ({found}); build an ordered structure")
    # In PDB files, many programs write 0 for "not given".
    for index, share in enumerate(atoms.arrays.get("occupancy", ())):
        if isinstance(share, float) and 0 < share < 0.999:
            raise LimpetError(
                f"atom {index} has partial occupancy ({share}); build an ordered structure"
            )


def check_formula(atoms: Atoms, block: CIFBlock) -> None:
    """The formula shows up rows that are cut off, symmetry that is lost, and unlocated hydrogen."""
    formula = _formula(block)
    spellings = formula, " ".join(map(_spelt, formula.split()))
    if formula and not any(_agrees(atoms, spelling) for spelling in spellings):
        raise LimpetError(
            f"the sites give {atoms.get_chemical_formula()}, but _chemical_formula_sum is "
            f"{formula!r}; add the missing atoms, or remove that line if the sites are right"
        )


def _formula(block: CIFBlock) -> str:
    """Empty unless it is plain elements and counts."""
    formula = str(block.get("_chemical_formula_sum", ""))
    return formula if re.fullmatch(r"(\s*[A-Z][a-z]?(\d+\.?\d*)?)+\s*", formula) else ""


def _agrees(atoms: Atoms, formula: str) -> bool:
    stated: dict[str, float] = {}
    for element, count in re.findall(r"([A-Z][a-z]?)([\d.]*)", formula):
        element = "H" if element == "D" else element
        stated[element] = stated.get(element, 0) + float(count or 1)
    found = Counter(atoms.get_chemical_symbols())
    scale = len(atoms) / (sum(stated.values()) or 1)
    return all(
        abs(stated.get(element, 0) * scale - found[element]) <= 0.02 * found[element]
        for element in {*stated, *found}
    )
