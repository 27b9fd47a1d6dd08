"""What default training reaches: on silicon in five minutes, and by fine-tuning on Li3PS4."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from ase import Atoms

import limpet
from common import add_choice, add_data, data_file, table
from limpet.io.structures import read_structures
from limpet.io.xyz_writer import format_frame

Row = list[object]


def score(name: str, test: Any, data: Any, folder: Path, **options: Any) -> Row:
    run = limpet.train(data, folder / "model.safetensors", report=lambda line: None, **options)
    frames = list(read_structures(test)) if isinstance(test, Path) else test
    scores = limpet.evaluate(frames, run.model).to_dict()
    predictions = limpet.load(run.model).predict(frames)
    inside = sum(
        abs(atoms.get_potential_energy() - p.energy) < 2 * p.energy_uncertainty
        for atoms, p in zip(frames, predictions, strict=True)
    )
    errors = (f"{scores[key]:.1f}" for key in ("energy_mae", "force_mae"))
    row = [name, *errors, f"{inside} of {len(frames)}", round(run.summary["seconds"])]
    print(row, flush=True)
    return row


def silicon(data: Path, folder: Path) -> list[Row]:
    train, test = (data_file(data, f"silicon/{part}.xyz.gz") for part in ("train", "test"))
    return [score("silicon", test, train, folder, minutes=5)]


def li3ps4(data: Path, folder: Path) -> list[Row]:
    """The set repeats frames within and across its files, so each is used once, where first met."""
    seen: set[bytes] = set()
    parts: dict[str, list[Atoms]] = {"train": [], "val": [], "test": []}
    for part, frames in parts.items():
        for atoms in read_structures(data_file(data, f"li3ps4/{part}.xyz")):
            if (key := atoms.positions.round(5).tobytes()) not in seen:
                seen.add(key)
                frames.append(atoms)
    print({part: len(frames) for part, frames in parts.items()})
    train, test = folder / "train.xyz", parts["val"] + parts["test"]
    train.write_text("".join(map(format_frame, parts["train"])))
    starts: dict[str, dict[str, str]] = {
        "from scratch": {},
        "from the starter": {"start": "starter"},
        "from the starter, LoRA": {"start": "starter", "tune": "lora"},
        "from the starter, heads only": {"start": "starter", "tune": "heads"},
    }
    return [
        score(f"Li3PS4 {name}", test, train, folder, epochs=50, **options)
        for name, options in starts.items()
    ]


def main() -> None:
    cases = {"silicon": silicon, "li3ps4": li3ps4}
    parser = argparse.ArgumentParser(description=__doc__)
    add_data(parser)
    add_choice(parser, "--cases", tuple(cases))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            row for case in arguments.cases for row in cases[case](arguments.data, Path(folder))
        ]
    print(table(["test MAE", "meV/atom", "meV/Å", "within 2σ", "seconds"], rows))


if __name__ == "__main__":
    main()
