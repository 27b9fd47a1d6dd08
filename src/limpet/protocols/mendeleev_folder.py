"""The folder of a Mendeleev run: logs that grow, and the state that continues them."""

import json
import os
import sys
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from limpet.errors import LimpetError
from limpet.io.atomic import atomic_path, check_output
from limpet.simulation.remd import State

if sys.platform != "win32":
    import fcntl

FORMAT = 1
STATE, ENERGIES, TRAJECTORY = "state.npz", "energies.txt", "trajectory.xyz"
FINAL, RESULTS, REPORT = "final.xyz", "results.json", "report.html"
_LOGS = (ENERGIES, TRAJECTORY)
_OUTPUTS = (STATE, *_LOGS, FINAL, RESULTS, REPORT)


class Folder:
    """`settings` are the JSON values that a run shares with the one that it continues."""

    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        self.path, self._settings = path, settings
        self._texts: dict[str, list[str]] = {name: [] for name in _LOGS}
        self._sizes = [0] * len(_LOGS)

    def load(self) -> State | None:
        """The last state that was saved, if any."""
        if not (self.path / STATE).exists():
            if taken := [name for name in _OUTPUTS if (self.path / name).exists()]:
                raise LimpetError(f"{self.path} has a {taken[0]} of its own; name another folder")
            return None
        try:
            with np.load(self.path / STATE, allow_pickle=False) as file:
                state = dict(file)
            header = json.loads(str(state.pop("header")))
            if header["format"] != FORMAT:
                raise self.refusal("it was made by another version of limpet")
            self._sizes, settings = list(map(int, header["sizes"])), dict(header["settings"])
        except (EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile):
            raise self.refusal(f"{STATE} is damaged") from None
        for key in settings | self._settings:
            if (old := settings.get(key)) != (new := self._settings.get(key)):
                values = f": {old}, not {new}" if len(f"{old}{new}") < 60 else ""
                raise self.refusal(f"it differs in its {key}{values}")
        for name, size in zip(_LOGS, self._sizes, strict=True):
            if size and not ((file := self.path / name).exists() and file.stat().st_size >= size):
                raise self.refusal(f"{name} is missing or cut off")
        return state

    def refusal(self, cause: str) -> LimpetError:
        return LimpetError(f"cannot continue the run in {self.path}: {cause}; name another folder")

    def add(self, name: str, text: str) -> None:
        """For a log. It reaches the disk with the next state."""
        self._texts[name].append(text)

    def save(self, state: State) -> None:
        for n, name in enumerate(_LOGS):
            if texts := self._texts[name]:
                with (self.path / name).open("ab") as file:
                    file.truncate(self._sizes[n])  # a kill may have left more than the state knows
                    file.write("".join(texts).encode(errors="replace"))
                    file.flush()
                    os.fsync(file.fileno())
                self._sizes[n] = (self.path / name).stat().st_size
                texts.clear()
        header = {"format": FORMAT, "settings": self._settings, "sizes": self._sizes}
        arrays: dict[str, Any] = state | {"header": np.array(json.dumps(header))}
        with atomic_path(self.path / STATE) as temporary, temporary.open("wb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())

    def energies(self) -> Any:
        """The rows of the log that belong to the saved state."""
        with (self.path / ENERGIES).open("rb") as file:
            return np.loadtxt(file.read(self._sizes[0]).splitlines(), ndmin=2)


@contextmanager
def open_folder(path: Path, settings: dict[str, Any], inputs: Sequence[Path]) -> Iterator[Folder]:
    """Make the folder, and keep other runs out of it."""
    if path.exists() and not path.is_dir():
        raise LimpetError(f"cannot write into {path}: it is not a folder")
    path.mkdir(exist_ok=True)
    for name in _OUTPUTS:
        check_output(path / name, inputs)
    with (path / ".lock").open("ab") as lock:
        if sys.platform != "win32":
            with suppress(OSError):  # some cluster file systems have no locks
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise LimpetError(f"cannot write into {path}: another run does") from None
        yield Folder(path, settings)
