"""`limpet build`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from limpet.cli import options
from limpet.cli.progress import say, share_bar


class Stage(StrEnum):
    generate = "generate"
    label = "label"
    clean = "clean"
    split = "split"  # type: ignore[assignment]
    train = "train"


def build(
    recipe: Annotated[Path, typer.Argument(help="A YAML file with the options of every step.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="By default, the recipe's name."),
    ] = None,
    until: Annotated[Stage, typer.Option(help="The last step to take.")] = Stage.train,
    spin: options.Spin = None,
) -> None:
    """Generate, label, clean and split a data set, and train a model on it.

    The same command continues after an interruption, and redoes what a changed recipe affects.
    """
    from limpet.datasets import building

    with share_bar("% of this step") as progress:
        result = building.build(
            recipe,
            output,
            until=until.value,
            spin=spin and spin.value,
            report=say,
            progress=progress,
        )
    if result.model:
        print(f"\nThe model is {result.model}")
