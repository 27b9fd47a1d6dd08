"""A step of i-PI for 500 atoms, against the bare calculator on the same trajectory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
from ase import Atoms

import limpet
from cases import aluminium
from common import MODELS, make_parser, require_prepared, table
from limpet.engines.ipi import run
from limpet.engines.ipi_client import serve

WARM_UP = 4
INPUT = """<simulation verbosity='quiet'>
<total_steps>{steps}</total_steps><prng><seed>0</seed></prng>
<output prefix='run'><properties filename='out' stride='{stride}'>
  [time{{picosecond}}, conserved{{electronvolt}}, temperature{{kelvin}}]
</properties></output>
<ffsocket name='model' mode='unix'><address>{address}</address></ffsocket>
<system>
  <initialize nbeads='1'>
    <file mode='ase'>start.xyz</file>
    <velocities mode='thermal' units='kelvin'>{temperature}</velocities>
  </initialize>
  <forces><force forcefield='model'/></forces>
  <ensemble><temperature units='kelvin'>{temperature}</temperature></ensemble>
  <motion mode='dynamics'><dynamics mode='{mode}'>
    <timestep units='femtosecond'>{timestep}</timestep>
    <thermostat mode='svr'><tau units='femtosecond'>50</tau></thermostat>
  </dynamics></motion>
</system></simulation>"""
ADDRESS = f"limpet-benchmark-{os.getpid()}"


def write_input(atoms: Atoms, steps: int, **changes: object) -> None:
    """start.xyz and input.xml, in the current folder."""
    values = {"stride": 10, "temperature": 300, "mode": "nvt", "timestep": 1} | changes
    atoms.write("start.xyz")
    Path("input.xml").write_text(INPUT.format(steps=steps, address=ADDRESS, **values))


def durations(times: list[float]) -> list[float]:
    return np.diff(times[WARM_UP:]).tolist()


def in_process(potential: limpet.Potential, **options: int | None) -> list[float]:
    times: list[float] = []
    run("input.xml", potential, progress=lambda _: times.append(time.perf_counter()), **options)
    return durations(times)


def over_socket(potential: limpet.Potential) -> list[float]:
    times: list[float] = []
    command = [sys.executable, Path(sys.executable).with_name("i-pi"), "input.xml"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            note = lambda _: times.append(time.perf_counter())  # noqa: E731
            serve(f"unix:{ADDRESS}", potential, "start.xyz", progress=note)
        finally:
            server.terminate()
    return durations(times)


def bare(calculator: limpet.Calculator, frames: list[Atoms]) -> list[float]:
    atoms, times = frames[0].copy(), []
    atoms.calc = calculator
    for frame in frames:
        atoms.positions = frame.positions
        atoms.get_potential_energy(), atoms.get_forces(), atoms.get_stress()
        times.append(time.perf_counter())
    return durations(times)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", choices=MODELS, default="xs")
    parser.add_argument("--steps", type=int, default=24, help="in each round")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    work = require_prepared(arguments.work)
    calculator = limpet.Calculator(work.model("limpet", arguments.model), device="cpu")
    potential, frames = calculator.potential, []

    times: dict[str, list[float]] = {"bare calculator": [], "in process": [], "Unix socket": []}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_input(aluminium(5), arguments.steps)
        predict = potential.predict
        potential.predict = lambda batch: frames.extend(batch) or predict(batch)
        in_process(potential)
        del potential.predict
        for _ in range(arguments.rounds):
            times["bare calculator"] += bare(calculator, frames)
            times["in process"] += in_process(potential)
            times["Unix socket"] += over_socket(potential)
    records = [
        {"route": name, "median_ms": 1e3 * statistics.median(t), "mean_ms": 1e3 * np.mean(t)}
        for name, t in times.items()
    ]
    rows = [
        [
            record["route"],
            *(f"{record[key]:.1f}" for key in ("median_ms", "mean_ms")),
            f"{record['median_ms'] / records[0]['median_ms'] - 1:+.1%}",
        ]
        for record in records
    ]
    work.report("ipi_overhead", records, table(["", "median, ms", "mean, ms", "overhead"], rows))


if __name__ == "__main__":
    main()
