"""Checking that a DFT run ended well. ASE returns the numbers of a failed run like any others."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from limpet.errors import StructureError


@dataclass(frozen=True)
class Markers:
    """The text by which a code's output shows how far it got."""

    finished: str
    frame_done: str
    unconverged: str | None = None
    # VASP does not always say that it gave up, so its SCF steps are counted against their limit.
    scf_step: str | None = None
    scf_limit: str | None = None  # a pattern whose group is the limit


MARKERS = {
    "aims-output": Markers(
        "Have a nice day", "Self-consistency cycle converged", "SCF cycle not converged"
    ),
    "espresso-out": Markers("JOB DONE", "!    total energy", "convergence NOT achieved"),
    "gaussian-out": Markers("Normal termination", "SCF Done", "Convergence failure"),
    "orca-output": Markers("TERMINATED NORMALLY", "FINAL SINGLE POINT ENERGY", "SCF NOT CONVERGED"),
    "vasp-out": Markers(
        finished="General timing and accounting",
        frame_done="FREE ENERGIE OF THE ION-ELECTRON SYSTEM",
        unconverged="EDIFF was not reached",
        scf_step="- Iteration ",
        scf_limit=r"\s*NELM\s*=\s*(\d+)",
    ),
    "vasp-xml": Markers(
        finished="</modeling>",
        frame_done="</calculation>",
        scf_step="<scstep>",
        scf_limit=r'\s*<i type="int" name="NELM">\s*(\d+)',
    ),
}


def check_run(lines: Iterable[str], markers: Markers) -> None:
    """Raise a StructureError, with the frame's index, if the run is unfinished or unconverged."""
    for fault in find_faults(lines, markers):
        raise fault


def find_faults(lines: Iterable[str], markers: Markers) -> Iterator[StructureError]:
    """Those of each frame, in order. An unfinished run's index is that of its next frame."""
    frame = steps = limit = 0
    finished = False
    for line in lines:
        if markers.frame_done in line:
            if 0 < limit <= steps:
                yield StructureError(f"the SCF cycle did not converge in {limit} steps", frame)
            frame, steps, finished = frame + 1, 0, False
        elif markers.finished in line:
            finished = True
        elif markers.unconverged and markers.unconverged in line:
            yield StructureError("the SCF cycle did not converge", frame)
        elif markers.scf_step and markers.scf_step in line:
            steps += 1
        elif markers.scf_limit and not limit and (match := re.match(markers.scf_limit, line)):
            limit = int(match[1])
    if not finished:
        yield StructureError("the calculation is unfinished, or its output is cut off", frame)
