"""`limpet calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

import limpet
from limpet.cli import options
from limpet.cli.progress import progress_bar


def calibrate(
    model: options.Model,
    train: Annotated[Path, typer.Option(help="The structures that the model was trained on.")],
    validation: Annotated[Path, typer.Option("--val", help="Held-out structures with energies.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model to write.")],
    members: Annotated[int, typer.Option(help="The ensemble's size; 0 for none.")] = 64,
    seed: options.Seed = 0,
    head: options.Head = None,
    spin: options.Spin = None,
    device: options.Device = None,
    energy_key: options.EnergyKey = None,
) -> None:
    """Fit a model's energy uncertainty and its ensemble."""
    from limpet.io.structures import count_structures

    with progress_bar("structures", lambda: count_structures(train)) as progress:
        limpet.calibrate(
            model,
            train,
            validation,
            output,
            head=head,
            spin=spin and spin.value,
            members=members,
            seed=seed,
            device=device,
            energy_key=energy_key,
            progress=progress,
        )
