"""Where a run stands, and the file from which it continues after a kill."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from limpet.errors import LimpetError
from limpet.io.atomic import atomic_path
from limpet.training.baseline import Baseline

FORMAT_VERSION = 1
Tensors = dict[str, dict[str, Tensor]]  # by group: "current", "best" and "optimizer"


class Position(BaseModel):
    run: dict[str, Any]  # the options, data and starting model that the state belongs to
    baseline: Baseline
    epoch: int = 0
    batch: int = 0  # the next one of the epoch
    steps: int = 0
    atoms: int = 0  # trained on so far
    seconds: float = 0.0  # since the run began, over all its starts
    step_seconds: float = 0.0  # of those, in training steps
    history: list[dict[str, Any]] = []  # one entry for each validation
    best: int = 0  # its place in the history


def save_state(path: Path, position: Position, tensors: Mapping[str, Mapping[str, Tensor]]) -> None:
    flat = {
        f"{group}:{key}": tensor.detach().cpu().contiguous()
        for group, members in tensors.items()
        for key, tensor in members.items()
    }
    metadata = {"format_version": str(FORMAT_VERSION), "position": position.model_dump_json()}
    with atomic_path(path) as temporary:
        save_file(flat, temporary, metadata)


def load_state(path: Path, run: Mapping[str, Any]) -> tuple[Position, Tensors]:
    """Refuses the state of another run, rather than using it or writing over it."""
    advice = "Delete it to start afresh, or choose another output"
    tensors: Tensors = {"current": {}, "best": {}, "optimizer": {}}
    try:
        with safe_open(path, "pt") as file:
            if int(file.metadata()["format_version"]) > FORMAT_VERSION:
                raise LimpetError(f"{path}: it comes from a newer limpet. {advice}")
            position = Position.model_validate_json(file.metadata()["position"])
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                group, _, key = name.partition(":")
                tensors[group][key] = file.get_tensor(name).clone()
    except (SafetensorError, ValidationError, KeyError, TypeError, ValueError):
        raise LimpetError(f"{path}: it is not a readable training state. {advice}") from None
    # Options that a later release adds are not held against an older state.
    if changed := [key for key, value in position.run.items() if run.get(key) != value]:
        raise LimpetError(
            f"{path}: it belongs to an unfinished run with other {', '.join(changed)}. {advice}"
        )
    return position, tensors
