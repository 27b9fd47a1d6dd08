"""The files and the text of commands that take --json and --report."""

import sys
from pathlib import Path
from typing import Any

from limpet.errors import LimpetError


def check_paths(file: Path, model: str | None, json: Path | None, report: Path | None) -> None:
    """Raise for whatever can be known to be wrong before a model is loaded."""
    from limpet.io.atomic import check_output
    from limpet.io.structures import structure_format

    outputs = [path for path in (json, report) if path]
    for output in outputs:
        check_output(output, [file, *filter(None, [model])])
    if json and report and json.resolve() == report.resolve():
        raise LimpetError(f"--json and --report both name {report}")
    structure_format(file)
    if model and outputs:  # a published name stands for a file too
        from limpet.checkpoints.hub import locate

        for output in outputs:
            check_output(output, [locate(model)[0]])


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
