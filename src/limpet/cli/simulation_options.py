"""The options that `limpet relax` and `limpet md` share."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from limpet.corrections import corrected

if TYPE_CHECKING:
    from limpet.potential import Potential


class Over(StrEnum):
    inversion = "2"
    tetrahedral = "24"
    octahedral = "48"
    icosahedral = "120"
    space_group = "space-group"


Average = Annotated[
    Over | None,
    typer.Option("--average", help="Average over this many orientations, or the space group."),
]
D3 = Annotated[bool, typer.Option("--d3", help="Add D3(BJ) dispersion for the model's functional.")]
D3Functional = Annotated[
    str | None,
    typer.Option("--d3-functional", metavar="NAME", help="As --d3, if the model records none."),
]
Pressure = Annotated[float, typer.Option("--pressure", "-P", metavar="GPA", help="In GPa.")]


def correct(
    potential: "Potential", average: Over | None, d3: bool, functional: str | None
) -> "Potential":
    """Add the corrections that the options name, and print them."""
    result = corrected(potential, average=average and average.value, d3=functional or d3)
    if result is not potential:
        details = result.description.removeprefix(f"{potential.description}, ")
        print(f"Corrections: {details}", flush=True)
    return result
