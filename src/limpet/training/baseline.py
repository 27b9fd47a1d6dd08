"""Fit each head's element offsets and scales, so that the network is left with numbers near one."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from limpet.errors import LimpetError, StructureError
from limpet.graph.geometry import Floats, volumes
from limpet.io.stress import stress_disagreement
from limpet.io.structures import frame_error
from limpet.network.model import Head, Model
from limpet.potential import load
from limpet.training.batches import Batcher
from limpet.training.sources import Frames, Source, cut_batches, picks_of

# Frames of one file that the fit uses, without and with a prediction for each.
_FRAMES, _PREDICTED_FRAMES, _FRAMES_OF_EACH_ELEMENT = 20_000, 1_000, 10
_LENGTH = 0.3  # Å; forces times this stand in for the spread of energies where that is smaller
_HOPELESS = 15.0  # eV/atom, beyond any cohesive energy


@dataclass(frozen=True)
class Baseline:
    offsets: Floats  # (sources, elements), eV
    spreads: dict[str, dict[str, float]]  # by head and quantity: the unit of its errors in the loss


@dataclass(frozen=True)
class _Sample:
    name: str
    fractions: Floats  # (frames, elements)
    labels: Floats  # (frames,): energy per atom
    known: Floats  # (frames,): what the starting model, or else ZBL, predicts of that
    forces: Floats  # (atoms, 3)
    virials: Floats  # (frames, 3, 3), per atom


def fit_baseline(
    model: Model,
    sources: Sequence[Source],
    base: Model | None,
    base_head: str | None,
    device: torch.device,
    report: Callable[[str], None],
) -> Baseline:
    """Changes the heads of `model`, which starts as `base` does if that is given."""
    inherited = () if base is None else base.heads[base.head_name(base_head)].targets.keys()
    offsets = np.zeros((len(sources), len(model.elements)))
    spreads = {}
    for name, head in model.heads.items():
        own = [n for n, source in enumerate(sources) if source.options.head == name]
        samples = {n: _sample(model, name, sources[n].train, base, device, report) for n in own}
        shared = [n for n in own if not sources[n].options.own_offsets]
        left, spread = [], []
        for group in (shared, *([n] for n in own if n not in shared)):
            shift, residuals, scatter = _fit_offsets([samples[n] for n in group], base is not None)
            offsets[group] = head.offsets.numpy() + shift
            left.append(residuals)
            spread.append(scatter)
        head.offsets = torch.from_numpy(offsets[shared[0]].copy())
        spreads[name] = _fit_scales(head, list(samples.values()), _rms(*spread), inherited)
        report(f"Offsets of {name}: {1000 * _rms(*left):.1f} meV/atom of energy is left to learn")
    return Baseline(offsets, spreads)


def _rms(*arrays: np.ndarray) -> float:
    values = np.concatenate([np.ravel(array) for array in arrays])
    values = values[np.isfinite(values)]
    return float(np.sqrt(np.mean(values**2))) if len(values) else 0.0


def _sample(
    model: Model,
    head: str,
    frames: Frames,
    base: Model | None,
    device: torch.device,
    report: Callable[[str], None],
) -> _Sample:
    frames = frames.sample(_FRAMES if base is None else _PREDICTED_FRAMES, _FRAMES_OF_EACH_ELEMENT)
    dataset, indices, sizes, atoms = (
        frames.dataset,
        frames.indices,
        frames.sizes,
        frames.atom_rows(),
    )
    order = np.argsort(model.elements)
    rows = order[np.searchsorted(model.elements, dataset.numbers[atoms], sorter=order)]
    counts = np.zeros((len(indices), len(model.elements)))
    np.add.at(counts, (np.repeat(np.arange(len(indices)), sizes), rows), 1)
    known = np.zeros(len(indices))
    if base is not None:
        known = _predict_and_check(model, head, frames, base, device, report)
    elif model.zbl_radii is not None:
        batcher, cores = Batcher(model), []
        for picks in cut_batches(picks_of(0, frames), 2_000):
            batch = batcher([dataset], picks)
            assert batch.core is not None
            cores.append(np.add.reduceat(batch.core[0], batch.geometry.starts[:-1]))
        known = np.concatenate(cores)
    virials = dataset.stresses[indices] * (volumes(dataset.cells[indices]) / sizes)[:, None, None]
    labels, fractions = dataset.energies[indices] / sizes, counts / sizes[:, None]
    return _Sample(dataset.name, fractions, labels, known / sizes, dataset.forces[atoms], virials)


def _predict_and_check(
    model: Model,
    head: str,
    frames: Frames,
    base: Model,
    device: torch.device,
    report: Callable[[str], None],
) -> Floats:
    """The starting model's energies. Refuses labels whose sign or unit it contradicts."""
    dataset = frames.dataset
    try:
        structures = dataset.structures(frames.indices.tolist())
        predictions = load(model, device=device, head=head).predict(structures)
    except StructureError as error:
        raise frame_error(dataset.name, frames.indices[error.index or 0], error.cause) from None
    energies = np.array([prediction.energy for prediction in predictions])
    if not set(dataset.numbers[frames.atom_rows()].tolist()) <= set(base.trained_elements):
        return energies  # the model knows too little to judge

    labels = dataset.forces[frames.atom_rows()]
    predicted = np.concatenate([prediction.forces for prediction in predictions])
    predicted[np.isnan(labels)] = np.nan
    if min(_rms(labels), _rms(predicted)) > 0.005:
        ratio = _rms(labels) / _rms(predicted)
        cosine = np.nanmean(labels * predicted) / (_rms(labels) * _rms(predicted))
        if cosine < -0.6:
            raise LimpetError(
                f"{dataset.name}: its forces oppose those of {base.name}. Are they gradients?"
            )
        if cosine > 0.8 and not 0.1 < ratio < 10:
            raise LimpetError(
                f"{dataset.name}: its forces are {ratio:.3g} times those of {base.name}. "
                "Are they in eV/Å?"
            )
    voigt = np.array([np.full(6, np.nan) if p.stress is None else p.stress for p in predictions])
    stresses = voigt[:, [[0, 5, 4], [5, 1, 3], [4, 3, 2]]]
    if doubt := stress_disagreement(dataset.stresses[frames.indices], stresses):
        report(f"Warning: {dataset.name}: {doubt}")
    return energies


def _fit_offsets(samples: Sequence[_Sample], pretrained: bool) -> tuple[Floats, Floats, Floats]:
    """The change of the offsets, what it leaves, and what offsets alone leave of the labels."""
    labels = np.concatenate([sample.labels for sample in samples])
    labelled = np.isfinite(labels)
    fractions = np.concatenate([sample.fractions for sample in samples])[labelled]
    known = np.concatenate([sample.known for sample in samples])
    wanted = np.column_stack([labels - known, labels])[labelled]
    # Where the compositions cannot tell elements apart, this is the least change that fits.
    shifts = np.linalg.lstsq(fractions, wanted, rcond=1e-8)[0]
    left, scatter = (wanted - fractions @ shifts).T
    # Medians, as the short dimers of a MAD-like set have enormous energies by right.
    typical = float(np.median(np.abs(left))) if len(left) else 0.0
    if typical > _HOPELESS or (pretrained and typical > 1 + 5 * np.median(np.abs(scatter))):
        raise LimpetError(
            f"{', '.join(sample.name for sample in samples)}: after fitting element offsets, "
            f"energies are still off by {typical:.3g} eV/atom. Are they in eV, and all from one "
            "method, on one energy zero?"
        )
    return shifts[:, 0], left, scatter


def _fit_scales(
    head: Head, samples: Sequence[_Sample], energy_spread: float, inherited: Collection[str]
) -> dict[str, float]:
    """Scale new readouts by their labels' spread. Inherited ones keep predicting what they did."""
    force_spread = _rms(*(sample.forces for sample in samples))
    energy_spread = max(energy_spread, _LENGTH * force_spread, 1e-3)
    spreads = dict.fromkeys(("energy", "forces", "stress"), energy_spread)
    spreads["direct_forces"] = max(force_spread, 1e-3)
    spreads["direct_stress"] = max(_rms(*(sample.virials for sample in samples)), 1e-3)
    for quantity, target in head.targets.items():
        if quantity not in inherited:
            target.scale = torch.full_like(target.scale, spreads[quantity])
    return spreads
