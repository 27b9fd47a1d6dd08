"""The options that several verbs share, so that each is spelt and explained once."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

DEFAULT_MODEL = "pet-mad-s"


class Precision(StrEnum):
    float32 = "float32"
    float64 = "float64"


class SpinMode(StrEnum):
    given = "given"
    predicted = "predicted"
    relaxed = "relaxed"


class Size(StrEnum):
    tiny = "tiny"
    xs = "xs"
    s = "s"


class Over(StrEnum):
    inversion = "2"
    tetrahedral = "24"
    octahedral = "48"
    icosahedral = "120"
    space_group = "space-group"


def option(metavar: str, text: str) -> Any:
    """One that takes a value, and is named after its parameter."""
    return typer.Option(metavar=metavar, help=text)


_MODEL = typer.Option(
    "--model", "-m", metavar="MODEL", help="A published name, name@version, or a file."
)
Model = Annotated[str, _MODEL]
OptionalModel = Annotated[str | None, _MODEL]
Head = Annotated[
    str | None, typer.Option("--head", metavar="NAME", help="The head, if not the model's default.")
]
Direct = Annotated[
    bool, typer.Option("--direct", help="Use the non-conservative force and stress heads.")
]
Spin = Annotated[
    SpinMode | None,
    typer.Option(
        "--spin",
        help="For a spin model: take the file's DFT moments as given, predict the moments from "
        "its initial ones (the default), or relax them too.",
    ),
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="A PyTorch device: cpu, cuda, cuda:1."),
]
Dtype = Annotated[Precision, typer.Option("--dtype", help="The network's precision.")]

Average = Annotated[
    Over | None,
    typer.Option("--average", help="Average over this many orientations, or the space group."),
]
D3 = Annotated[bool, typer.Option("--d3", help="Add D3(BJ) dispersion for the model's functional.")]
D3Functional = Annotated[
    str | None,
    typer.Option("--d3-functional", metavar="NAME", help="As --d3, if the model records none."),
]

Structures = Annotated[Path, typer.Argument(help="Structures, in any format that ASE reads.")]
XyzOutput = Annotated[
    Path, typer.Option("--output", "-o", help="Extended XYZ; may end in .gz, .bz2 or .xz.")
]
_SEED = typer.Option("--seed", metavar="S", help="Decides every random choice.")
Seed = Annotated[int, _SEED]
OptionalSeed = Annotated[int | None, _SEED]

Fmax = Annotated[
    float, typer.Option("--fmax", metavar="eV/Å", help="The largest force that may remain.")
]
Cell = Annotated[
    bool, typer.Option("--cell/--fixed-cell", help="Relax the periodic cell vectors too.")
]
Symprec = Annotated[
    float, typer.Option("--symprec", metavar="Å", help="The tolerance for space groups.")
]
Pressure = Annotated[float, typer.Option("--pressure", "-P", metavar="GPA", help="In GPa.")]

EnergyKey = Annotated[
    str | None, typer.Option("--energy-key", metavar="KEY", help="The energy label, in eV.")
]
ForcesKey = Annotated[
    str | None, typer.Option("--forces-key", metavar="KEY", help="The forces label, in eV/Å.")
]
StressKey = Annotated[
    str | None, typer.Option("--stress-key", metavar="KEY", help="The stress label, in eV/Å³.")
]
VirialKey = Annotated[
    str | None, typer.Option("--virial-key", metavar="KEY", help="The virial label, in eV.")
]

Json = Annotated[
    Path | None, typer.Option("--json", metavar="FILE", help="Write the results as JSON.")
]
Report = Annotated[
    Path | None,
    typer.Option("--report", metavar="FILE.html", help="Write a self-contained HTML report."),
]

Calculator = Annotated[
    str | None,
    typer.Option(
        "--calculator",
        metavar="MODULE:CALLABLE",
        help="Score the ASE calculator that this returns, as in ase.calculators.emt:EMT.",
    ),
]
Predictions = Annotated[
    str | None,
    typer.Option(
        "--predictions",
        metavar="PREFIX",
        help="Score the file's own PREFIXenergy, PREFIXforces and PREFIXstress.",
    ),
]
DataTheory = Annotated[
    str | None, typer.Option("--theory", metavar="NAME", help="The labels' level of theory.")
]
SkipUnknown = Annotated[
    bool,
    typer.Option("--skip-unknown", help="Skip and count frames with elements the model lacks."),
]
Elements = Annotated[
    str | None,
    typer.Option("--elements", metavar="H,C,O", help="Skip and count frames with other elements."),
]
