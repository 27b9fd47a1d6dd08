"""`limpet train`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from limpet.cli import options
from limpet.cli.progress import say, share_bar
from limpet.errors import LimpetError


class Tune(StrEnum):
    all = "all"
    heads = "heads"
    lora = "lora"


def train(
    file: Annotated[Path, typer.Argument(help="Labelled structures, or a YAML file of options.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The model to write (.safetensors).")
    ] = None,
    start: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="A model to fine-tune.")
    ] = None,
    tune: Annotated[Tune | None, typer.Option(help="What fine-tuning may change.")] = None,
    replay: Annotated[
        Path | None, typer.Option(help="Labelled frames of the old domain, against forgetting.")
    ] = None,
    size: Annotated[
        options.Size | None, typer.Option(help="By default, by the amount of data.")
    ] = None,
    spin: Annotated[
        bool | None,
        typer.Option("--spin/--no-spin", help="Learn how the energy depends on the site moments."),
    ] = None,
    minutes: Annotated[float | None, typer.Option(help="How long to train; 10 by default.")] = None,
    epochs: Annotated[int | None, typer.Option(help="How long to train, reproducibly.")] = None,
    validation: Annotated[
        Path | None, typer.Option("--val", help="Validation frames; else a tenth is held out.")
    ] = None,
    theory: options.DataTheory = None,
    seed: options.OptionalSeed = None,
    device: options.Device = None,
    energy_key: options.EnergyKey = None,
    forces_key: options.ForcesKey = None,
    stress_key: options.StressKey = None,
    virial_key: options.VirialKey = None,
    magmoms_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The site moments, in μB.")
    ] = None,
) -> None:
    """Train or fine-tune a model, and fit its uncertainty.

    After an interruption, the same command continues the run.
    """
    from limpet.training import run

    def given(**values: Any) -> dict[str, Any]:
        return {name: value for name, value in values.items() if value is not None}

    settings = given(start=start, tune=tune, replay=replay, size=size, device=device)
    settings |= given(minutes=minutes, epochs=epochs, seed=seed, spin=spin)
    of_data = given(validation=validation, theory=theory, energy_key=energy_key)
    of_data |= given(forces_key=forces_key, stress_key=stress_key, virial_key=virial_key)
    of_data |= given(magmoms_key=magmoms_key)
    if run.is_config_file(file) and of_data:
        raise LimpetError(f"give {', '.join(of_data)} under `data` in {file}")
    if output is None and not run.is_config_file(file):
        raise LimpetError("name the model to write, as in -o model.safetensors")
    data = file if run.is_config_file(file) else of_data | {"path": file}
    with share_bar() as progress:
        run.train(data, output, report=say, progress=progress, **settings)
