"""The `limpet` command. Heavy imports stay inside the commands, so that `--help` is instant."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from limpet import LimpetError, __version__
from limpet.cli import (
    benchmark,
    build,
    calibrate,
    clean,
    evaluate,
    export,
    generate,
    inspect,
    ipi,
    label,
    lammps,
    mag188,
    magnet,
    md,
    mendeleev,
    models,
    predict,
    relax,
    select,
    split,
    train,
)

INTERRUPTED = 130  # the shell's exit status for Ctrl-C

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # file names may hold [brackets], and Rich is slow to import
)
app.command()(predict.predict)
app.command()(relax.relax)
app.command()(md.md)
app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})(
    lammps.lammps
)
app.command()(ipi.ipi)
app.command()(train.train)
app.command()(calibrate.calibrate)
app.command()(evaluate.evaluate)
app.command()(inspect.inspect)
app.command()(generate.generate)
app.command()(label.label)
app.command()(clean.clean)
app.command()(select.select)
app.command()(split.split)
app.command()(build.build)
benchmark.app.command()(mag188.mag188)
benchmark.app.command()(mendeleev.mendeleev)
models.app.command()(export.export)
app.add_typer(benchmark.app, name="benchmark")
app.add_typer(magnet.app, name="magnet")
app.add_typer(models.app, name="models")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"limpet {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Fast universal interatomic potentials."""


def main(args: Sequence[str] | None = None) -> None:
    """Run a command and exit. Faults in the input end in one line; only bugs get a traceback."""
    if args is None:
        _set_up_process()
    try:
        app(args, prog_name="limpet")
    except LimpetError as error:
        _fail(f"error: {error}")
    except OSError as error:
        _fail(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
    except MemoryError:
        _fail("error: out of memory; this job needs a larger machine, or smaller structures")
    except KeyboardInterrupt:
        _fail("interrupted", INTERRUPTED)
    except SystemExit as stop:
        if stop.code == INTERRUPTED:  # Typer's silent translation of Ctrl-C
            _fail("interrupted", INTERRUPTED)
        raise


def _set_up_process() -> None:
    """Global settings, for when the process is ours."""
    warnings.filterwarnings("ignore", "FHI-aims IO is moving")  # ASE's note to programmers
    os.environ.setdefault("SPGLIB_WARNING", "OFF")  # it prints the attempts that it then repeats
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # its encoding may lack Å or σ
    # Importing PyTorch and Numba makes very many objects that never die. Searching them for
    # garbage, during the imports and again at exit, would take about a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(status)
