"""FHI-aims, with the settings of MAD-1.5."""

import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ase.io
from ase import Atoms
from ase.data import chemical_symbols

from limpet.errors import LimpetError, StructureError
from limpet.io.atomic import atomic_path
from limpet.io.compression import open_text
from limpet.io.structures import read_structures
from limpet.labelling.jobs import Job
from limpet.labelling.licensed import Licensed, find
from limpet.labelling.periodic import boxed, k_mesh
from limpet.labelling.settings import AimsSettings, Protocol, digest

_R2SCAN = "libxc MGGA_X_R2SCAN+MGGA_C_R2SCAN"
# Pr to Yb, and Pu to No: without spins, this function keeps their SCF cycles from converging.
_CONFINED = dict.fromkeys(range(59, 71), 5) | dict.fromkeys(range(94, 103), 6)
_RESERVED = {"charge", "spin", "xc", "relax_geometry", "relax_unit_cell", "sc_iter_limit"}


class Aims(Licensed):
    settings: AimsSettings
    stdout = output = "aims.out"
    last_input = "control.in"

    def __init__(self, values: Mapping[str, Any] | None) -> None:
        self.settings = settings = AimsSettings.of(values)
        settings.refuse_extra(_RESERVED)
        self.spin = "predicted" if settings.spin else None
        self._species = _read_species(settings.species_dir or os.environ.get("AIMS_SPECIES_DIR"))
        details = settings.details() | {"species": digest(self._species)}
        self.protocol = Protocol("aims", settings.xc, details)

    def check(self, atoms: Atoms) -> None:
        if missing := set(atoms.symbols) - self._species.keys():
            raise StructureError(f"species_dir has no file for {', '.join(sorted(missing))}")

    def write(self, job: Job, folder: Path) -> None:
        atoms = boxed(job.atoms, self.settings.vacuum) if job.atoms.pbc.any() else job.atoms
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            ase.io.write(folder / "geometry.in", atoms, format="aims", parallel=False)
        lines = [f"{key} {_text(value)}\n" for key, value in self._keywords(job).items()]
        lines += [f"\n{self._species[symbol]}" for symbol in dict.fromkeys(atoms.symbols)]
        with atomic_path(folder / self.last_input) as temporary:
            temporary.write_text("".join(lines))

    def _keywords(self, job: Job) -> dict[str, Any]:
        settings = self.settings
        xc = _R2SCAN if settings.xc.lower() == "r2scan" else settings.xc
        keywords: dict[str, Any] = {"override_warning_libxc": True} if "libxc" in xc else {}
        keywords |= {
            "xc": xc if "libxc" in xc else xc.lower(),
            "spin": "collinear" if settings.spin else "none",
            "charge": job.charge,
            "relativistic": "atomic_zora scalar",
            "occupation_type": ["gaussian", settings.smearing],
            "sc_accuracy_etot": 1e-6,
            "sc_accuracy_forces": 1e-4,
            "sc_accuracy_rho": 1e-5,
            "sc_iter_limit": settings.max_scf,
            "compute_forces": True,
        }
        if job.atoms.pbc.any():
            keywords["k_grid"] = k_mesh(job.atoms, settings.k_density)
        if job.atoms.pbc.all():
            keywords["compute_analytical_stress"] = True
        if relax := job.relax:
            keywords["relax_geometry"] = ["trm", relax["fmax"]]
            keywords["max_relaxation_steps"] = relax["steps"]
            keywords |= {"relax_unit_cell": "full"} if relax["cell"] else {}
        return keywords | settings.extra

    def read(self, job: Job, folder: Path) -> tuple[list[Atoms], dict[str, Any]]:
        path = find(folder, self.output)
        assert path is not None
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            frames = list(read_structures(path))
        with open_text(path) as file:
            text = file.read()
        version = re.search(r"(?:FHI-aims version +:|^ +Version) +(\S+)", text, re.MULTILINE)
        program = f"FHI-aims {version[1]}" if version else "FHI-aims"
        return frames, {"relaxed": "Present geometry is converged" in text, "program": program}


def _read_species(folder: str | Path | None) -> dict[str, str]:
    """The user's species files, which are left as they are, without the confined d functions."""
    if not folder:
        raise LimpetError(
            "FHI-aims needs its species files: set species_dir or AIMS_SPECIES_DIR to the folder "
            "species_defaults/defaults_2020/tight"
        )
    species = {}
    for number, symbol in enumerate(chemical_symbols):
        path = Path(folder).expanduser() / f"{number:02}_{symbol}_default"
        if path.is_file():
            text = path.read_text(errors="replace")
            if shell := _CONFINED.get(number):
                text = re.sub(rf"(?m)^[ \t]*confined[ \t]+{shell}[ \t]+d\b.*\n?", "", text)
            species[symbol] = text.removesuffix("\n") + "\n"
    if not species:
        raise LimpetError(f"{folder} has no species files, such as 01_H_default")
    return species


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return f".{str(value).lower()}." if isinstance(value, bool) else str(value)
