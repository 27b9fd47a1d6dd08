"""`limpet magnet`."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from limpet.cli import magnet_set, options
from limpet.cli.loading import load_potential
from limpet.cli.options import option
from limpet.cli.progress import share_bar
from limpet.cli.results import check_paths, show
from limpet.errors import LimpetError, StructureError

if TYPE_CHECKING:
    from limpet.magnetism.results import Result

app = typer.Typer(help="Magnetic orderings and exchange.", no_args_is_help=True)


Structure = Annotated[Path, typer.Argument(help="One crystal, in any cell and format.")]
Folder = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="DIR", help="By default NAME-orderings, NAME-exchange."),
]
Magnetic = Annotated[
    str | None, option("Fe,Ni", "The elements that get moments, if not the d and f blocks.")
]


@app.command()
def orderings(
    structure: Structure,
    model: options.Model,
    output: Folder = None,
    max_cells: Annotated[
        int | None, option("N", "Primitive cells in the largest supercell (2 to 4, by size).")
    ] = None,
    top: Annotated[int, option("N", "Orderings to evaluate in full, list and write.")] = 20,
    relax_top: Annotated[int, option("N", "How many of the lowest orderings to relax.")] = 5,
    fmax: options.Fmax = 0.01,
    cell: options.Cell = True,
    magnetic: Magnetic = None,
    symprec: options.Symprec = 0.01,
    seed: options.Seed = 0,
    json: options.Json = None,
    report: options.Report = None,
    head: options.Head = None,
    spin: options.Spin = None,
    device: options.Device = None,
    dtype: options.Dtype = options.Precision.float32,
) -> None:
    """Find a crystal's lowest collinear orderings.

    Ranks the symmetry-distinct ones, relaxes the best, and writes a table and magnetic CIFs.
    """
    from limpet.magnetism.orderings import find_orderings
    from limpet.magnetism.ranking import Ranking

    _run(
        find_orderings,
        Ranking,
        structure,
        (model, head, False, device, dtype, spin),
        (output, json, report),
        max_cells=max_cells,
        top=top,
        relax=relax_top,
        fmax=fmax,
        cell=cell,
        magnetic=magnetic,
        symprec=symprec,
        seed=seed,
    )


@app.command()
def exchange(
    structure: Structure,
    model: options.Model,
    output: Folder = None,
    cutoff: Annotated[
        float | None, option("Å", "The longest bond, if not the model's exchange radius.")
    ] = None,
    no_monte_carlo: Annotated[
        bool, typer.Option("--no-monte-carlo", help="Only J and the mean field.")
    ] = False,
    spins: Annotated[int, option("N", "In the larger Monte Carlo box, roughly.")] = 2000,
    sweeps: Annotated[int, option("N", "At each temperature near the transition.")] = 2000,
    magnetic: Magnetic = None,
    symprec: options.Symprec = 0.01,
    seed: options.Seed = 0,
    json: options.Json = None,
    report: options.Report = None,
    head: options.Head = None,
    spin: options.Spin = None,
    device: options.Device = None,
    dtype: options.Dtype = options.Precision.float32,
) -> None:
    """Find exchange couplings and the ordering temperature.

    J is given by neighbour shell, for E = E0 + Σ J e_i·e_j with each bond once and unit vectors,
    so J > 0 is antiferromagnetic. The temperature is by mean field and by Monte Carlo.
    """
    from limpet.magnetism.exchange import Exchange, find_exchange

    _run(
        find_exchange,
        Exchange,
        structure,
        (model, head, False, device, dtype, spin),
        (output, json, report),
        cutoff=cutoff,
        monte_carlo=not no_monte_carlo,
        spins=spins,
        sweeps=sweeps,
        magnetic=magnetic,
        symprec=symprec,
        seed=seed,
    )


app.add_typer(magnet_set.app)


def _run(
    find: Callable[..., "Result"],
    kind: type["Result"],
    structure: Path,
    model: tuple[Any, ...],
    outputs: tuple[Path | None, Path | None, Path | None],
    **settings: Any,
) -> None:
    from limpet.io.compression import plain_stem
    from limpet.io.moments import for_spin
    from limpet.io.structures import read_structures

    folder, json, report = outputs
    check_paths(structure, model[0], json, report)
    folder = folder or Path(f"{plain_stem(structure)}-{kind.topic}")
    kind.check_folder(folder, [structure, Path(model[0])])
    atoms, *others = islice(read_structures(structure), 2)
    if others:
        raise LimpetError(f"{structure}: it holds several structures; give a file with one")

    potential = load_potential(*model)
    try:
        with share_bar() as progress:
            atoms = for_spin(atoms, potential.spin)
            result = find(atoms, potential, progress=progress, **settings)
    except StructureError as error:
        raise LimpetError(f"{structure}: {error.cause}") from error
    try:
        result.write(folder)
    finally:
        show(result, json, report)
    print(f"Wrote {folder}/")
