"""The one path from structures to predictions."""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms

from limpet.checkpoints import load_model
from limpet.errors import LimpetError, ModelError, StructureError
from limpet.evaluators.base import Evaluation, Evaluator
from limpet.evaluators.fused import FusedEvaluator
from limpet.evaluators.indices import Indexer
from limpet.evaluators.plain import PlainEvaluator
from limpet.evaluators.repulsion import repulsion
from limpet.graph.geometry import Floats, Geometry, Integers, volumes
from limpet.graph.pairs import PairList, Pairs
from limpet.network.folding import Weights
from limpet.network.llpr import LLPR
from limpet.network.model import Model
from limpet.network.pet import PET
from limpet.prediction import Prediction

DTYPES = {"float32": torch.float32, "float64": torch.float64}
BATCH_ATOMS = 1_000  # structures are evaluated together up to this size
SKIN = 0.6  # Å; a pair list serves until an atom has moved half as far
_VOIGT = ([0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1])

ModelSource = str | os.PathLike[str] | Model


def load(
    model: ModelSource,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype = "float32",
    head: str | None = None,
    direct: bool = False,
) -> "Potential":
    """Prepare a model for prediction, from a published name such as "pet-mad-s" or a file.

    `head` chooses among the model's levels of theory. With `direct`, forces and stress come from
    the non-conservative heads: faster, but not the energy's gradient.
    """
    place, precision = _device(device), _dtype(dtype)
    return Potential(
        model if isinstance(model, Model) else load_model(model), place, precision, head, direct
    )


def _dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise LimpetError(f"dtype must be float32 or float64, not {dtype!r}")
    return DTYPES[name]


def _device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    name, _, number = str(device).partition(":")
    if name not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise LimpetError(f"device must be cpu, cuda or cuda:N, not {device!r}")
    if name == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise LimpetError(f"PyTorch finds no GPU for the device {device!r}")
    return torch.device(device)


class Potential:
    """A model that is ready to predict. `load` makes one."""

    def __init__(
        self, model: Model, device: torch.device, dtype: torch.dtype, head: str | None, direct: bool
    ) -> None:
        self.model, self.device, self.dtype, self.direct = model, device, dtype, direct
        self.head_name = _head_name(model, head)
        self.head = model.heads[self.head_name]
        if direct and "direct_forces" not in self.head.targets:
            raise ModelError(f"{model.name} has no direct forces in its head {self.head_name!r}")
        self._targets = {
            quantity: target
            for quantity, target in sorted(
                self.head.targets.items(), key=lambda t: t[0] != "energy"
            )
            if direct or quantity == "energy"
        }
        names = [target.name for target in self._targets.values()]
        with torch.no_grad(), torch.inference_mode(False):
            network = PET(Weights(model.weights, dtype, device), model.hypers, names)
        self._evaluator: Evaluator
        if device.type == "cpu" and dtype == torch.float32:
            self._evaluator = FusedEvaluator(network, backward=not direct)
        else:
            self._evaluator = PlainEvaluator(network, dtype, device)
        self._last_layers = {
            name: (linear.weight.double().cpu().numpy(), linear.bias.double().cpu().numpy())
            for name, linear in network.last_layers.items()
            if linear.bias is not None
        }
        energy = self._targets["energy"]
        self._seeds = None
        if not direct:
            self._seeds = energy.scale.numpy()[:, None] * self._last_layers[energy.name][0]
        self._llpr = None if self.head.uncertainty is None else LLPR(self.head.uncertainty)
        self._indexer = Indexer(model)
        zbl_reach = 0.0 if model.zbl_radii is None else 2 * float(model.zbl_radii.max())
        self._radius = max(model.hypers.cutoff, zbl_reach)
        self._pair_list: PairList | None = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts from the model again: the fast path holds raw addresses."""
        return Potential, (self.model, self.device, self.dtype, self.head_name, self.direct)

    def predict(self, structures: Atoms | Iterable[Atoms]) -> list[Prediction]:
        """One prediction for each structure. The structures are left as they are."""
        predictions: list[Prediction] = []
        for batch in _batches([structures] if isinstance(structures, Atoms) else structures):
            try:
                with self._lock:
                    predictions += self._predict(batch)
            except StructureError as error:
                raise StructureError(error.cause, len(predictions) + (error.index or 0)) from None
        return predictions

    def _pairs(self, geometry: Geometry) -> Pairs:
        known = self._pair_list
        if known is None or not known.covers(geometry, self._radius):
            # A skin only pays when the same atoms come back.
            again = known is not None and np.array_equal(known.geometry.starts, geometry.starts)
            known = self._pair_list = None
            known = self._pair_list = PairList.search(geometry, self._radius + SKIN * again)
        return known.measure(geometry)

    def _output(self, quantity: str, evaluation: Evaluation, rows: Integers) -> Floats:
        """(atoms, outputs), scaled."""
        target = self._targets[quantity]
        weight, bias = self._last_layers[target.name]
        values = np.einsum("af,of->ao", evaluation.features[target.name], weight) + bias
        return values * target.scale.numpy()[rows, None]

    def _predict(self, structures: Sequence[Atoms]) -> list[Prediction]:
        geometry = Geometry.of(structures)
        indices = self._indexer(structures)
        rows, firsts = indices["element"], geometry.starts[:-1]
        pairs = self._pairs(geometry)
        evaluation = self._evaluator.evaluate(pairs, indices, self._seeds)

        energies = self._output("energy", evaluation, rows)[:, 0] + self.head.offsets.numpy()[rows]
        forces, virials = evaluation.forces, evaluation.virials
        if forces is None:
            forces = self._output("direct_forces", evaluation, rows)
            means = np.add.reduceat(forces, firsts) / np.diff(geometry.starts)[:, None]
            forces -= means[geometry.structure_of_atom]
            if "direct_stress" in self._targets:
                virials = self._output("direct_stress", evaluation, rows).reshape(-1, 3, 3)
        if self.model.zbl_radii is not None:
            numbers = np.array(self.model.elements)[rows]
            core = repulsion(pairs, numbers, self.model.zbl_radii.numpy()[rows])
            energies, forces = energies + core[0], forces + core[1]
            virials = None if virials is None else virials + core[2]
        finite = np.isfinite(energies) & np.isfinite(forces).all(axis=1)
        if not finite.all():
            index, atom = geometry.locate(int(finite.argmin()))
            raise StructureError(f"the model's result for atom {atom} is not finite", index)

        totals = np.add.reduceat(energies, firsts)
        sigmas = deviations = None
        if self._llpr is not None:
            features = evaluation.features[self._targets["energy"].name][:, :-1]
            sums = np.array(
                [part.sum(axis=0, dtype=np.float64) for part in np.split(features, firsts[1:])]
            )
            sigmas, deviations = self._llpr.sigma(sums), self._llpr.deviations(sums)
        stresses = _stresses(virials, geometry)
        return [
            Prediction(
                energy=float(totals[n]),
                energies=energies[first : geometry.starts[n + 1]],
                forces=forces[first : geometry.starts[n + 1]],
                stress=stresses[n],
                energy_uncertainty=None if sigmas is None else float(sigmas[n]),
                energy_ensemble=None if deviations is None else totals[n] + deviations[n],
            )
            for n, first in enumerate(firsts)
        ]


def _head_name(model: Model, head: str | None) -> str:
    for name in (model.default_head,) if head is None else (head, f"energy/{head}"):
        if name in model.heads:
            return name
    raise ModelError(f"{model.name} has no head {head!r}; it has {', '.join(model.heads)}")


def _batches(structures: Iterable[Atoms]) -> Iterator[list[Atoms]]:
    batch: list[Atoms] = []
    size = 0
    for atoms in structures:
        if not isinstance(atoms, Atoms):
            raise TypeError(f"expected ASE's Atoms, not {type(atoms).__name__}")
        if batch and size + len(atoms) > BATCH_ATOMS:
            yield batch
            batch, size = [], 0
        batch.append(atoms)
        size += len(atoms)
    if batch:
        yield batch


def _stresses(virials: Floats | None, geometry: Geometry) -> list[Floats | None]:
    """In Voigt order, for the structures that have a volume."""
    if virials is None:
        return [None] * len(geometry.cells)
    totals = np.add.reduceat(virials, geometry.starts[:-1])
    voigt = (totals + totals.swapaxes(1, 2))[:, *_VOIGT] / 2
    return [
        row / volume if volume > 0 and periodic.any() else None
        for row, volume, periodic in zip(
            voigt, volumes(geometry.cells), geometry.periodic, strict=True
        )
    ]
