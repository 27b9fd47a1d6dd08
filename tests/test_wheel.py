"""The package as it is installed, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import ase.io
import pytest
from spinning import oxide

import limpet

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.programs
def test_a_wheel_predicts_offline_with_its_own_models(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    leftovers = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", source / "src", ignore=leftovers)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", site, source], check=True)
    assert (site / "limpet/checkpoints/starter.safetensors").is_file()

    ase.io.write(tmp_path / "in.xyz", oxide())
    command = [site / "bin/limpet", "predict", "in.xyz", "-m", "starter-spin", "-o", "out.xyz"]
    environment = os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, *command], cwd=tmp_path, env=environment, check=True)
    (expected,) = limpet.load("starter-spin").predict(oxide())
    energy = ase.io.read(tmp_path / "out.xyz").info["limpet_energy"]
    assert energy == pytest.approx(expected.energy, abs=1e-4)
