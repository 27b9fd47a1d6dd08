"""`limpet benchmark mendeleev`."""

from pathlib import Path
from typing import Annotated

import typer

from limpet.cli import options
from limpet.cli.loading import load_potential, load_source
from limpet.cli.progress import progress_bar, say
from limpet.cli.results import show


def mendeleev(
    dft: Annotated[
        list[Path] | None, typer.Argument(help="Clusters with DFT forces, to score the model on.")
    ] = None,
    model: options.OptionalModel = None,
    calculator: options.Calculator = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="For the run's files.")
    ] = Path("mendeleev"),
    steps: Annotated[
        int, typer.Option(metavar="N", help="The length in all, with those done before.")
    ] = 200_000,
    elements: Annotated[
        str | None, typer.Option(metavar="H,C,O", help="If not all of the model's.")
    ] = None,
    replicas: Annotated[int, typer.Option(metavar="N", help="From 300 to 3000 K.")] = 16,
    timestep: Annotated[float, typer.Option(metavar="FS", help="In femtoseconds.")] = 0.5,
    seed: options.Seed = 0,
    theory: options.DataTheory = None,
    head: options.Head = None,
    direct: options.Direct = False,
    spin: options.Spin = None,
    device: options.Device = None,
    dtype: options.Dtype = options.Precision.float32,
) -> None:
    """The MAD-1.5 paper's stability test: replica exchange of a cluster of all the elements.

    The defaults are the paper's. The same command continues a run, or with more steps extends it.
    """
    if (model is None) == (calculator is None):
        raise typer.BadParameter("give either --model or --calculator")
    if calculator and spin:
        raise typer.BadParameter("--spin needs --model")

    from limpet.protocols.mendeleev import mendeleev

    if model is None:
        source = load_source(None, calculator, None, head, direct, device, dtype)
    else:
        source = load_potential(model, head, direct, device, dtype, spin)
    with progress_bar("steps", lambda: steps) as progress:
        result = mendeleev(
            source,
            output,
            steps=steps,
            elements=elements,
            replicas=replicas,
            timestep=timestep,
            seed=seed,
            dft=dft or (),
            theory=theory,
            log=say,
            progress=progress,
        )
    print()
    show(result, None, None)
    print(f"Wrote {output / 'report.html'}")
