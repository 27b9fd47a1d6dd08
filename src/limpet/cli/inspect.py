"""`limpet inspect`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from limpet import LimpetError
from limpet.cli import options
from limpet.cli.progress import progress_bar


def inspect(
    file: Annotated[Path, typer.Argument(help="Structures, in any format that ASE reads.")],
    by: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            help="The key that names subsets. By default dataset, subset or config_type.",
        ),
    ] = None,
    report: options.Report = None,
    json_file: options.Json = None,
    energy_key: options.EnergyKey = None,
    forces_key: options.ForcesKey = None,
    stress_key: options.StressKey = None,
    virial_key: options.VirialKey = None,
) -> None:
    """Show a data set's labels, elements, subsets and suspect frames."""
    from limpet.io.atomic import atomic_path, check_output
    from limpet.io.labels import LabelKeys
    from limpet.io.structures import count_structures, structure_format

    for path in filter(None, (report, json_file)):
        check_output(path, [file])
    if report and json_file and report.resolve() == json_file.resolve():
        raise LimpetError(f"--report and --json cannot both write {report}")
    structure_format(file)

    from limpet.evaluation.inspection import inspect_data
    from limpet.evaluation.inspection_report import as_html, as_text

    keys = LabelKeys(energy_key, forces_key, stress_key, virial_key)
    with progress_bar("structures", lambda: count_structures(file)) as progress:
        inspection = inspect_data(file, keys, by, progress)
    print(as_text(inspection), flush=True)
    for output, render in (
        (json_file, lambda: json.dumps(inspection.to_dict(), indent=2) + "\n"),
        (report, lambda: as_html(inspection)),
    ):
        if output:
            with atomic_path(output) as temporary:
                temporary.write_text(render(), encoding="utf-8", errors="replace")
            print(f"Wrote {output}")
