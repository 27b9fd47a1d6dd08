"""Import a metatrain checkpoint: PET, bare or inside an LLPR wrapper."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from limpet.checkpoints.metatensor_buffer import read_column
from limpet.checkpoints.metatrain_settings import read_hypers, read_targets, read_version, section
from limpet.checkpoints.torch_archive import TorchArchive
from limpet.checkpoints.validation import check_elements, check_parameter_count, check_tensor
from limpet.errors import ModelError
from limpet.network.model import OUTPUT_SIZES, Head, Model, Target, Uncertainty
from limpet.network.weights import Shape, weight_shapes

# A last layer ends in the name of its block, such as "energy___0". Our targets have one block.
_LAST_LAYER = re.compile(r"((?:node|edge)_last_layers\.[^.]+\.\d+)\.[^.]+___0(\..+)")
_READOUT = re.compile(r"(?:node|edge)_(?:heads|last_layers)\.([^.]+)\.")
_NOT_WEIGHTS = ("additive_models.", "scaler.", "finetune_config", "species_to_species_index")


class _State:
    """A state dict, under our names for its keys."""

    def __init__(self, archive: TorchArchive, entries: dict[str, Any]) -> None:
        self.archive = archive
        self.entries: dict[str, Any] = {}
        for key, value in entries.items():
            key = key.removeprefix("backend.")
            if last_layer := _LAST_LAYER.fullmatch(key):
                key = "".join(last_layer.groups())
            self.entries[key] = value

    def tensor(self, key: str, shape: Shape | None = None) -> Tensor:
        tensor = self.archive.tensor(self.entries.get(key), key)
        if shape is not None:
            check_tensor(key, tensor, shape)
        return tensor

    def column(self, key: str, labels: tuple[int, ...]) -> Tensor:
        """(labels,) float64 from a metatensor buffer. The label -1 stands for every row."""
        values = read_column(self.tensor(key), key)
        if list(values) == [-1]:
            values = dict.fromkeys(labels, values[-1])
        if values.keys() != set(labels):
            raise ModelError(f"{key!r} does not have one row for each element")
        return torch.tensor([values[label] for label in labels], dtype=torch.float64, device="cpu")


def import_checkpoint(archive: TorchArchive) -> Model:
    checkpoint = archive.contents
    if not isinstance(checkpoint, dict) or "architecture_name" not in checkpoint:
        raise ModelError("it is a PyTorch file but not a metatrain checkpoint")
    wrapper, wrapper_version = None, None
    if checkpoint["architecture_name"] == "llpr":
        wrapper_version = read_version(checkpoint, "llpr")
        wrapper = _State(archive, _best_state(checkpoint))
        checkpoint = section(checkpoint, "wrapped_model_checkpoint")
    version = read_version(checkpoint, "pet")

    model_data = section(checkpoint, "model_data")
    hypers, zbl = read_hypers(section(model_data, "model_hypers"), version)
    dataset = section(model_data, "dataset_info")
    targets = read_targets(dataset, zbl)
    state = _State(archive, _best_state(checkpoint))
    if wrapper is not None:
        # Training the ensemble can also train the network, whose weights are then the wrapper's.
        trained = {
            key.removeprefix("model."): value
            for key, value in wrapper.entries.items()
            if key.startswith("model.")
        }
        state.entries.update(_State(archive, trained).entries)

    elements = _read_elements(state)
    sizes = {
        name: OUTPUT_SIZES[quantity] for head in targets.values() for quantity, name in head.items()
    }
    shapes = weight_shapes(hypers, len(elements), sizes)
    check_parameter_count(shapes)
    dropped = section(dataset, "targets").keys() - sizes.keys()
    weights = _read_weights(state, shapes, dropped)

    heads = {}
    for name, quantities in targets.items():
        heads[name] = Head(
            targets={
                quantity: Target(target, _read_scale(state, target, len(elements)))
                for quantity, target in quantities.items()
            },
            offsets=state.column(f"additive_models.0.{name}_composition_buffer", elements),
        )
        if wrapper is not None:
            heads[name].uncertainty = _read_uncertainty(wrapper, name, hypers.num_features)

    wrapping = "" if wrapper is None else f" in LLPR v{wrapper_version}"
    provenance: dict[str, Any] = {"source_format": f"metatrain PET v{version}{wrapping}"}
    if dropped:
        provenance["dropped_targets"] = sorted(dropped)
    return Model(
        hypers=hypers,
        elements=elements,
        trained_elements=_trained_elements(checkpoint, elements, heads),
        weights=weights,
        heads=heads,
        default_head=next(iter(heads)),
        zbl_radii=state.tensor("additive_models.1.covalent_radii").double() if zbl else None,
        provenance=provenance,
    )


def _best_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    has_best = checkpoint.get("best_model_state_dict") is not None
    return section(checkpoint, "best_model_state_dict" if has_best else "model_state_dict")


def _read_elements(state: _State) -> tuple[int, ...]:
    """The atomic number of each embedding row."""
    table = state.tensor("species_to_species_index")  # row by atomic number; -1 for none
    if table.ndim != 1 or table.is_floating_point() or len(table) > 1000:
        raise ModelError("'species_to_species_index' is not a table of atomic numbers")
    pairs = sorted((row, number) for number, row in enumerate(table.tolist()) if row >= 0)
    if [row for row, _ in pairs] != list(range(len(pairs))):
        raise ModelError("'species_to_species_index' does not give each element its own row")
    elements = tuple(number for _, number in pairs)
    check_elements(elements)
    return elements


def _read_weights(
    state: _State, shapes: Mapping[str, Shape], dropped_targets: set[str]
) -> dict[str, Tensor]:
    weights, used = {}, set()
    for key, shape in shapes.items():
        module, _, kind = key.rpartition(".")
        factors = f"{module}.lora_B.weight", f"{module}.lora_A.weight"
        adapted = factors[0] in state.entries
        stored = f"{module}.linear.{kind}" if adapted else key
        weights[key] = state.tensor(stored)
        used.add(stored)
        if adapted and kind == "weight" and len(shape) == 2:
            alpha, rank = _lora_settings(state)
            check_tensor(stored, weights[key], shape)
            up = state.tensor(factors[0], (shape[0], rank)).double()
            down = state.tensor(factors[1], (rank, shape[1])).double()
            # Rounding the sum to float32 would change the model at the level of 1e-7.
            weights[key] = weights[key].double() + alpha / rank * (up @ down)
            used.update(factors)
    # A weight that goes unused is a part of the network that we would silently leave out.
    for key in sorted(state.entries.keys() - used):
        readout = _READOUT.match(key)
        if not key.startswith(_NOT_WEIGHTS) and not (readout and readout[1] in dropped_targets):
            raise ModelError(f"it has the unknown weight {key!r}")
    return weights


def _lora_settings(state: _State) -> tuple[float, int]:
    config = section(section(state.entries, "finetune_config"), "config")
    alpha, rank = config.get("alpha", 8), config.get("rank", 4)  # metatrain's defaults
    if type(alpha) in (int, float) and abs(alpha) < 1e9 and type(rank) is int and 0 < rank < 1e9:
        return alpha, rank
    raise ModelError("its LoRA 'alpha' and 'rank' are unreadable")


def _read_scale(state: _State, target: str, num_elements: int) -> Tensor:
    rows = tuple(range(num_elements))  # scales are labelled by row, offsets by atomic number
    per_target = f"scaler.{target}_per_target_scaler_buffer"
    if per_target not in state.entries:
        return state.column(f"scaler.{target}_scaler_buffer", rows)
    per_property = f"scaler.{target}_per_property_scaler_buffer"
    return state.column(per_target, rows) * state.column(per_property, rows)


def _trained_elements(
    checkpoint: dict[str, Any], elements: tuple[int, ...], heads: dict[str, Head]
) -> tuple[int, ...]:
    """Fitting leaves an absent element with an offset of exactly 0 and a force scale of 1."""
    match checkpoint.get("train_hypers"):
        case {"atomic_baseline": baseline} | {"fixed_composition_weights": baseline} if baseline:
            return elements  # the offsets were given and not fitted, so zeros say nothing
    seen = torch.zeros(len(elements), dtype=torch.bool, device="cpu")
    for head in heads.values():
        seen |= head.offsets != 0
    if not seen.any():
        return elements
    for head in heads.values():
        if forces := head.targets.get("direct_forces"):
            seen |= forces.scale != 1
    return tuple(number for number, was_seen in zip(elements, seen, strict=True) if was_seen)


def _read_uncertainty(wrapper: _State, target: str, features: int) -> Uncertainty | None:
    label = target if target == "energy" else f"mtt::aux::{target.replace('mtt::', '')}"
    label, square = f"{label}_uncertainty", (features, features)
    factorised = f"cholesky_{label}" in wrapper.entries  # from wrapper v4
    key = f"cholesky_{label}" if factorised else f"covariance_{label}"
    if key not in wrapper.entries:
        return None
    matrix = wrapper.tensor(key, square)
    if not matrix.any():  # allocated for every target, but never fitted for this one
        return None
    members = f"llpr_ensemble_layers.{target}.weight"
    return Uncertainty(
        cholesky=(matrix.tril() if factorised else _factorise(matrix, key)).double(),
        multiplier=wrapper.tensor(f"multiplier_{label}", (1,)).item(),
        ensemble=wrapper.tensor(members).double() if members in wrapper.entries else None,
    )


def _factorise(covariance: Tensor, name: str) -> Tensor:
    """The factor that metatrain derives from a v3 file: with the least ridge that works."""
    symmetric = (0.5 * (covariance + covariance.T)).double()
    identity = torch.eye(len(symmetric), dtype=torch.float64, device="cpu")
    ridge = 1e-20
    while ridge < 1e16:
        factor, failed = torch.linalg.cholesky_ex(symmetric + ridge * identity)
        if not failed:
            return factor.to(covariance.dtype).contiguous()  # rounded as a v4 file would hold it
        ridge *= 10
    raise ModelError(f"{name!r} is not a covariance matrix")
