"""Fast universal interatomic potentials."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from limpet.errors import LimpetError, ModelError, StructureError

if TYPE_CHECKING:
    from limpet.calculator import Calculator
    from limpet.datasets.generation import generate
    from limpet.datasets.splitting import split
    from limpet.evaluation.scoring import evaluate
    from limpet.potential import Potential, load
    from limpet.prediction import Prediction
    from limpet.protocols.mad import benchmark
    from limpet.training.calibration import calibrate
    from limpet.training.run import train

__version__ = "0.1.0"
__all__ = [
    "Calculator",
    "LimpetError",
    "ModelError",
    "Potential",
    "Prediction",
    "StructureError",
    "benchmark",
    "calibrate",
    "evaluate",
    "generate",
    "load",
    "split",
    "train",
]

# Imported on first use, so that `limpet --help` does not wait for PyTorch.
_MODULES = {
    "Calculator": "calculator",
    "Potential": "potential",
    "Prediction": "prediction",
    "benchmark": "protocols.mad",
    "calibrate": "training.calibration",
    "evaluate": "evaluation.scoring",
    "generate": "datasets.generation",
    "load": "potential",
    "split": "datasets.splitting",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'limpet' has no attribute {name!r}")
    return getattr(import_module(f"limpet.{_MODULES[name]}"), name)
