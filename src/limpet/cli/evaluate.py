"""`limpet evaluate`, and the steps that `limpet benchmark` shares with it."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import limpet
from limpet.cli import options
from limpet.cli.options import Precision
from limpet.cli.progress import progress_bar


def evaluate(
    file: Annotated[Path, typer.Argument(help="Labelled structures, in any format ASE reads.")],
    model: options.OptionalModel = None,
    calculator: options.Calculator = None,
    predictions: options.Predictions = None,
    by: Annotated[
        str | None, typer.Option(metavar="KEY", help="Group the frames by a key, such as subset.")
    ] = None,
    json: options.Json = None,
    report: options.Report = None,
    skip_unknown: options.SkipUnknown = False,
    elements: options.Elements = None,
    theory: options.DataTheory = None,
    energy_key: options.EnergyKey = None,
    forces_key: options.ForcesKey = None,
    stress_key: options.StressKey = None,
    virial_key: options.VirialKey = None,
    head: options.Head = None,
    direct: options.Direct = False,
    spin: options.Spin = None,
    device: options.Device = None,
    dtype: options.Dtype = Precision.float32,
) -> None:
    """Measure the errors of energies, forces and stresses against a file's labels.

    Without a model or a calculator, this scores the predictions that `limpet predict` wrote.
    """
    from limpet.io.labels import LabelKeys
    from limpet.io.structures import count_structures

    check_paths(file, model, json, report)
    source = load_source(model, calculator, predictions, head, direct, device, dtype, spin)
    with progress_bar("structures", lambda: count_structures(file)) as progress:
        scores = limpet.evaluate(
            file,
            source,
            predictions=predictions,
            by=by,
            keys=LabelKeys(energy_key, forces_key, stress_key, virial_key),
            theory=theory,
            skip_unknown=skip_unknown,
            elements=elements,
            progress=progress,
        )
    show(scores, json, report)


def check_paths(file: Path, model: str | None, json: Path | None, report: Path | None) -> None:
    """Raise for whatever can be known to be wrong before a model is loaded."""
    from limpet.io.atomic import check_output
    from limpet.io.structures import structure_format

    outputs = [path for path in (json, report) if path]
    for output in outputs:
        check_output(output, [file, *filter(None, [model])])
    if json and report and json.resolve() == report.resolve():
        raise limpet.LimpetError(f"--json and --report both name {report}")
    structure_format(file)
    if model and outputs:  # a published name stands for a file too
        from limpet.checkpoints.hub import locate

        for output in outputs:
            check_output(output, [locate(model)[0]])


def load_source(
    model: str | None,
    calculator: str | None,
    predictions: str | None,
    head: str | None,
    direct: bool,
    device: str | None,
    dtype: Precision,
    spin: options.SpinMode | None = None,
) -> Any:
    """A potential, an ASE calculator, or None for the predictions in the file."""
    if sum(choice is not None for choice in (model, calculator, predictions)) > 1:
        raise typer.BadParameter("give only one of --model, --calculator and --predictions")
    if model is not None:
        return limpet.load(
            model, device=device, dtype=dtype.value, head=head, direct=direct, spin=spin
        )
    if head or direct or spin or device or dtype != Precision.float32:
        raise typer.BadParameter("--head, --direct, --spin, --device and --dtype need --model")
    if calculator is None:
        return None

    from limpet.evaluation.sources import load_calculator

    sys.path.append(str(Path.cwd()))  # for the user's own module; last, so that it hides nothing
    return load_calculator(calculator)


def show(result: Any, json: Path | None, report: Path | None) -> None:
    """Write and print. Neither a closed pipe nor a full disk loses the results of a long run."""
    lines = [str(result)]
    try:
        for path, write in ((json, result.write_json), (report, result.write_report)):
            if path:
                write(path)
                lines.append(f"Wrote {path}")
    finally:
        encoding = sys.stdout.encoding or "utf-8"  # it may lack Å or σ
        print("\n".join(lines).encode(encoding, "replace").decode(encoding))
