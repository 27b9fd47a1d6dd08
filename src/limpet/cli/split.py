"""`limpet split`."""

from pathlib import Path
from typing import Annotated

import typer

from limpet import LimpetError
from limpet.cli import options
from limpet.cli.progress import progress_bar


def split(
    file: options.Structures,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the parts.")
    ],
    fractions: Annotated[
        str, typer.Option(metavar="A,B,C", help="Training, validation and test.")
    ] = "80,10,10",
    by: Annotated[
        str | None, typer.Option(metavar="KEY", help="The key to stratify by, if not subset.")
    ] = None,
    group: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY",
            help="Keep frames with one value together; formula is the reduced one. Repeatable.",
        ),
    ] = None,
    also: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Another level of theory to split alike. Repeatable."),
    ] = None,
    benchmark: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Find the formulas shared with this file.")
    ] = None,
    drop_duplicates: Annotated[
        bool, typer.Option("--drop-duplicates", help="Keep only the first of equal frames.")
    ] = False,
    drop_shared: Annotated[
        bool, typer.Option("--drop-shared", help="Leave out frames with a benchmark's formula.")
    ] = False,
    seed: options.Seed = 0,
) -> None:
    """Split a data set into training, validation and test files."""
    from limpet.datasets import splitting
    from limpet.datasets.split_report import as_text
    from limpet.io.structures import count_structures

    try:
        shares = [float(word) for word in fractions.split(",")]
    except ValueError:
        raise LimpetError(f"--fractions needs numbers as in 80,10,10, not {fractions!r}") from None

    def reads() -> int | None:
        paths = [file, *(also or [])] * 2 + ([benchmark] if benchmark else [])
        sizes = {path: count_structures(path) or 0 for path in set(paths)}
        return sum(sizes[path] for path in paths) if all(sizes.values()) else None

    with progress_bar("structures read", reads) as progress:
        result = splitting.split(
            file,
            output,
            fractions=shares,
            by=by,
            group=group or (),
            also=also or (),
            benchmark=benchmark,
            drop_duplicates=drop_duplicates,
            drop_shared=drop_shared,
            seed=seed,
            progress=progress,
        )
    print(as_text(result))
    print(f"Wrote {output / splitting.SUMMARY}")
