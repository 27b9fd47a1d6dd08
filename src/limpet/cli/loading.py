"""Loading the model that a command's options name."""

from typing import TYPE_CHECKING

import limpet
from limpet.cli.options import Precision, SpinMode

if TYPE_CHECKING:
    from limpet.potential import Potential


def load_potential(
    model: str,
    head: str | None = None,
    direct: bool = False,
    device: str | None = None,
    dtype: Precision = Precision.float32,
    spin: SpinMode | None = None,
) -> "Potential":
    """Load it, and print which version and level of theory that turned out to be."""
    potential = limpet.load(
        model, device=device, dtype=dtype.value, head=head, direct=direct, spin=spin
    )
    print(f"Model: {potential.description}", flush=True)
    return potential
