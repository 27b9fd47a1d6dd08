"""`limpet benchmark mag188`."""

from pathlib import Path
from typing import Annotated

import typer

from limpet.cli import options
from limpet.cli.loading import load_source
from limpet.cli.options import Precision
from limpet.cli.progress import progress_bar
from limpet.cli.results import check_paths, show
from limpet.errors import LimpetError


def mag188(
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="DIR", help="A set in MAG188's layout. Else MAG188 is downloaded."),
    ] = None,
    model: options.OptionalModel = None,
    spin: options.Spin = None,
    calculator: options.Calculator = None,
    predictions: options.Predictions = None,
    predictions_file: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="The endpoints with stored predictions. Repeatable."),
    ] = None,
    json: options.Json = None,
    report: options.Report = None,
    skip_unknown: options.SkipUnknown = False,
    elements: options.Elements = None,
    theory: options.DataTheory = None,
    head: options.Head = None,
    direct: options.Direct = False,
    device: options.Device = None,
    dtype: options.Dtype = Precision.float32,
) -> None:
    """MAG188: errors on relaxed magnetic states, and how well they are ranked.

    The card's reference table stands beside the result if the data is the whole set.
    """
    from limpet.io.atomic import check_output
    from limpet.protocols.mag188 import benchmark
    from limpet.protocols.mag188_data import load_data

    files = predictions_file or []
    if predictions and not files and Path(predictions).is_file():  # an easy slip, with one meaning
        files, predictions = [Path(predictions)], None
    if files and (model or calculator):
        raise typer.BadParameter("give only one of --model, --calculator and stored predictions")
    if folder is None and not (model or calculator or files):
        raise LimpetError("name what to score, with --model, --calculator or --predictions-file")
    data = load_data(folder)
    check_paths(data.path("sample"), model, json, report)
    for output in filter(None, (json, report)):
        check_output(output, [*data.files, *files])
    source = load_source(
        model, calculator, predictions, head, direct, device, dtype, spin if model else None
    )
    with progress_bar("endpoints", lambda: sum(map(len, data.endpoints.values()))) as progress:
        result = benchmark(
            data,
            source,
            spin=spin.value if spin else None,
            predictions=predictions,
            predictions_file=files,
            theory=theory,
            skip_unknown=skip_unknown,
            elements=elements,
            progress=progress,
        )
    show(result, json, report)
