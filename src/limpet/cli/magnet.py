"""`limpet magnet`."""

import typer

app = typer.Typer(help="Magnetic orderings and exchange.", no_args_is_help=True)
