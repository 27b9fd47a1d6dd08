"""Generating one subset, as a seeded stream of unlabelled structures."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from ase import Atoms

from limpet.datasets.parents import Parents, Source, bare, family
from limpet.datasets.subsets import SUBSETS, Subset, check_number, choose_elements, choose_settings
from limpet.errors import LimpetError
from limpet.io.frame import Frame
from limpet.io.identity import geometry_identity

TRIMERS = 2306  # as many as MAD-1.5 has
PATIENCE = 200  # repeats in a row, after which a parent is taken to have nothing new


def generate(
    subset: str,
    *,
    elements: str | Iterable[str] | None = None,
    parents: Source | None = None,
    count: int | None = None,
    seed: int = 0,
    report: Callable[[str], None] = lambda line: None,
    **settings: Any,
) -> Iterator[Atoms]:
    """The structures of one of MAD-1.5's subsets, tagged with `subset` and `frame_id`.

    `parents` is a file or a list. The arguments and all parents are checked before this returns.
    `report` gets a line about parents that were left out.
    """
    name, chosen, settings = choose(subset, elements, parents is not None, count, settings)
    recipe = SUBSETS[name]
    # With the name in it, one seed gives every subset its own numbers.
    entropy = [zlib.crc32(name.encode()), check_number("seed", seed)]
    random = np.random.default_rng(entropy)

    structures: Iterable[Atoms]
    if parents is not None:
        source = Parents(parents)
        allowed = None if recipe.elements else chosen  # the elements either fill or filter
        usable = source.usable(allowed, recipe.check)
        if not usable.any():
            cause = "no structure has only these elements" if len(usable) else "there are none"
            raise LimpetError(f"{source.name}: {cause}")
        if not usable.all():
            report(f"Skipped {(~usable).sum():,} of {len(usable):,} parents for their elements")
        arguments = settings | ({"elements": chosen} if recipe.elements else {})
        structures = _derive(recipe, arguments, source, usable, count, entropy, report)
    elif recipe.kind == "drawn":
        structures = (recipe.make(chosen, random) for _ in range(count or TRIMERS))
    else:
        total, make = recipe.make(chosen, **settings)
        if count is not None and count > total:
            raise LimpetError(f"--count is {count:,}, but these elements give {total:,} {name}")
        picks = np.sort(random.choice(total, count, replace=False)) if count else range(total)
        structures = map(make, picks)
    return _tagged(structures, name)


def choose(
    subset: str,
    elements: str | Iterable[str] | None,
    has_parents: bool,
    count: int | None,
    settings: dict[str, Any],
) -> tuple[str, tuple[int, ...] | None, dict[str, Any]]:
    """Check the arguments of `generate`. Gives the subset's name, elements and settings."""
    name = subset.lower().replace("-", "_")
    if name not in SUBSETS:
        raise LimpetError(f"there is no subset {subset!r}; choose from {', '.join(SUBSETS)}")
    recipe = SUBSETS[name]
    chosen = recipe.elements if elements is None else choose_elements(elements)
    settings = choose_settings(name, settings, chosen or ())
    if count is not None:
        check_number("count", count)
    if (recipe.kind == "derived") != has_parents:
        raise LimpetError(f"{name} {'takes no' if has_parents else 'needs'} --parents")
    return name, chosen, settings


def _tagged(structures: Iterable[Atoms], name: str) -> Iterator[Atoms]:
    for index, atoms in enumerate(structures):
        atoms.info = {"subset": name, "frame_id": index, **atoms.info}
        # As many decimals as MAD's files have. Adding zero removes -0.0.
        atoms.positions = atoms.positions.round(8) + 0.0
        atoms.cell.array[:] = atoms.cell.array.round(8) + 0.0
        yield atoms


def _derive(
    recipe: Subset,
    arguments: dict[str, Any],
    parents: Parents,
    usable: np.ndarray,
    count: int | None,
    entropy: list[int],
    report: Callable[[str], None],
) -> Iterator[Atoms]:
    """Share `count` evenly among the parents. A later pass asks others for what some lack."""
    random = np.random.default_rng(entropy)
    seen: set[bytes] = set()
    fertile = usable.copy()  # may have more to give
    drawn = np.zeros(len(usable), dtype=int)  # how far each parent's stream has been read
    given = np.zeros(len(usable), dtype=int)
    while True:
        shares = fertile if count is None else _shares(count - len(seen), fertile, random)
        for index, frame in enumerate(islice(parents, np.flatnonzero(shares)[-1] + 1)):
            if not shares[index]:
                continue
            wanted = recipe.each if count is None else given[index] + shares[index]
            name, repeats = family(frame), 0
            fertile[index] = False
            with parents.naming(index):
                # Its own generator lets a later pass replay the stream, and go on from there.
                own = np.random.default_rng([*entropy, index + 1])
                for atoms in islice(recipe.make(bare(frame), own, **arguments), drawn[index], None):
                    drawn[index] += 1
                    if (key := geometry_identity(Frame.of(atoms))) in seen:
                        if (repeats := repeats + 1) == PATIENCE:
                            break
                        continue
                    seen.add(key)
                    given[index], repeats = given[index] + 1, 0
                    atoms.info["parent"] = name
                    yield atoms
                    if given[index] == wanted:
                        fertile[index] = True
                        break
        if count is None or len(seen) == count or not fertile.any():
            break

    why = f"{recipe.left_out} do not count"
    if not seen:
        raise LimpetError(f"{parents.name}: no structure can be made ({why})")
    if count is not None and len(seen) < count:
        raise LimpetError(
            f"{parents.name}: --count is {count:,}, but there are {len(seen):,} ({why})"
        )
    if barren := int((usable & ~fertile & (given == 0)).sum()):
        report(f"{barren:,} of {usable.sum():,} parents gave nothing ({why})")


def _shares(count: int, fertile: np.ndarray, random: np.random.Generator) -> np.ndarray:
    rows = np.flatnonzero(fertile)
    each, rest = divmod(count, len(rows))
    shares = fertile * each
    shares[random.choice(rows, rest, replace=False)] += 1
    return shares
