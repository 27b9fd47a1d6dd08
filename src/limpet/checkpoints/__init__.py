"""Models in and out: published names, metatrain's checkpoints and limpet's own model file."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from limpet.checkpoints import hub, published

if TYPE_CHECKING:
    from limpet.network.model import Model

__all__ = ["load_model", "save_model"]

# The readers are imported on use, so that listing and downloading do not wait for PyTorch.


def load_model(name_or_path: str | os.PathLike[str]) -> Model:
    """Load a published model ("pet-mad-s", "pet-mad-s@1.5.0"), a .ckpt or a .safetensors file."""
    path, release = hub.locate(name_or_path)

    from limpet.checkpoints.reader import read_model

    model = read_model(path)
    name = path.name if release is None else release.label
    if hub.is_built_in(name_or_path):
        name = path.stem
    model.provenance.setdefault("source", model.provenance.get("name", name))
    model.provenance["name"] = name
    if release is not None:
        # The table describes the main head only; further heads are at other levels of theory.
        level = published.level_of(release)
        if level is not None:
            head = model.heads[model.default_head]
            head.theory, head.energy_kind = level.theory, level.energy_kind
            model.provenance["includes_dispersion"] = level.includes_dispersion
    return model


def save_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model` as a .safetensors model file, which appears whole or not at all."""
    from limpet.checkpoints.model_file import write_model_file

    write_model_file(model, path)
