"""A whole training run, from data files to a calibrated model, its curve and its summary."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import Atoms

from limpet import __version__
from limpet.checkpoints import hub, load_model, save_model
from limpet.errors import LimpetError
from limpet.io.atomic import atomic_path, check_output
from limpet.network.model import Model
from limpet.network.weights import weight_shapes
from limpet.potential import choose_device
from limpet.training.baseline import fit_baseline
from limpet.training.calibration import fit_uncertainty
from limpet.training.config import Config, make_config, read_config
from limpet.training.curve import describe_errors, draw_curve
from limpet.training.loop import Diverged, Loop
from limpet.training.objective import Objective
from limpet.training.optimizer import Optimizer, choose_settings
from limpet.training.parameters import Parameters
from limpet.training.resume import Position
from limpet.training.sources import REPLAY_HEAD, Frames, Source, open_sources
from limpet.training.start import starting_model
from limpet.training.team import Team, join_team

_COVARIANCE_FRAMES = 20_000  # of each file; more would change the uncertainty little

Report = Callable[[str], None]


@dataclass(frozen=True)
class Training:
    """What a run leaves. `summary` is what its JSON file holds."""

    model: Path
    curve: Path
    summary_file: Path
    summary: dict[str, Any]


def train(
    data: Any,
    output: str | os.PathLike[str] | None = None,
    *,
    report: Report = print,
    progress: Callable[[float], None] = lambda done: None,
    **options: Any,
) -> Training:
    """Train on a data file, on a list of them, or as a YAML file says.

    `options` are the keys of that file, with `start` for its `from`, and override it.
    `report` gets the lines to show, and `progress` the share of the run that is done.
    """
    for name, key in (("start", "from"), ("start_head", "from_head")):
        if name in options:
            options[key] = options.pop(name)
    if output is not None:
        options["output"] = Path(output)
    if isinstance(data, str | os.PathLike) and is_config_file(Path(data)):
        config = read_config(Path(data), options)
    else:
        config = make_config(options | {"data": data})
    with join_team(choose_device(config.device)) as team, torch.enable_grad():
        return _run(config, team, report if team.leads else lambda line: None, progress)


def is_config_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def _run(config: Config, team: Team, report: Report, progress: Callable[[float], None]) -> Training:
    began, output = time.monotonic(), config.output
    curve, summary_file, state = (
        output.with_suffix(suffix) for suffix in (".curve.png", ".summary.json", ".resume")
    )
    inputs = [p for entry in config.data for p in (entry.path, entry.validation) if p]
    inputs += [config.replay] if config.replay else []
    inputs += [hub.locate(config.start)[0]] if config.start else []
    for path in (output, curve, summary_file, state):
        check_output(path, inputs)

    base = None if config.start is None else load_model(config.start)
    kind = None if base is None else base.heads[base.head_name(config.start_head)].energy_kind
    sources = open_sources(config, None if kind is None else kind == "atomization_energy", report)
    model = starting_model(config, sources, base)
    baseline = fit_baseline(model, sources, base, config.start_head, team.device, report)
    new = set() if base is None else set(model.trained_elements) - set(base.trained_elements)
    parameters = Parameters(model, config, new, len(sources), team.device)
    settings = choose_settings(config, model.hypers)
    count = sum(weight.numel() for weight in model.weights.values())
    report(
        f"{'Training from scratch' if base is None else f'Fine-tuning {base.name}'}: "
        f"{count:,} weights, {settings.optimizer} at {settings.learning_rate:g}"
    )
    objective = Objective(model, sources, baseline, parameters, config.loss, team.device)
    position = Position(run=_identity(config, sources, base), seconds=time.monotonic() - began)
    optimizer = Optimizer(parameters.learned, settings)
    loop = Loop(config, model, sources, parameters, objective, optimizer, team, position, state)
    if loop.position.steps:
        report(f"Continuing from step {loop.position.steps} of {state}")

    def validated(entry: dict[str, Any]) -> None:
        errors = describe_errors(entry["errors"][model.default_head])
        report(f"Epoch {entry['epoch']}, step {entry['steps']}, {entry['seconds']:.0f} s: {errors}")

    try:
        loop.run(validated, progress)
    except Diverged as error:
        if not loop.position.best:
            raise LimpetError(f"{error}. No model was written: none had learned anything") from None
        if team.leads:
            save_model(
                _finished(model, parameters.weights(loop.best), config, sources, base), output
            )
            state.unlink(missing_ok=True)
        raise LimpetError(f"{error}. The last good model is in {output}") from None

    at = loop.position
    kept = at.history[at.best]
    summary = {
        "validation_mae": kept["errors"],
        "kept_step": kept["steps"],
        **at.model_dump(include={"steps", "epoch", "seconds"}),
        "atoms_per_second": at.atoms / at.step_seconds,
        **settings._asdict(),
        "hypers": model.hypers.model_dump(),
        "options": config.model_dump(mode="json", by_alias=True),
        "history": at.history,
    }
    report(f"Kept step {kept['steps']}: {describe_errors(kept['errors'][model.default_head])}")
    if config.replay is not None:
        before, after = (entry["errors"][REPLAY_HEAD] for entry in (at.history[0], kept))
        summary["old_domain_mae"] = {"before": before, "after": after}
        report(f"Old domain before: {describe_errors(before)}")
        report(f"Old domain after: {describe_errors(after)}")
    if team.leads:
        model = _finished(model, parameters.weights(loop.best), config, sources, base)
        _calibrate(model, sources, config, team.device, report)
        save_model(model, output)
        draw_curve(at.history, at.best, curve)
        with atomic_path(summary_file) as temporary:
            temporary.write_text(json.dumps(summary, indent=1) + "\n", encoding="utf-8")
        state.unlink(missing_ok=True)
        report(f"Wrote {output}, {curve.name} and {summary_file.name}")
    return Training(output, curve, summary_file, summary)


def _identity(config: Config, sources: Sequence[Source], base: Model | None) -> dict[str, Any]:
    """What a run's state depends on. Files count by their content, so they may move."""
    paths = {"output", "device", "start", "replay", "data"}
    identity = config.model_dump(mode="json", exclude=paths)
    identity["data"] = [
        [
            source.options.model_dump(mode="json", exclude={"path", "validation"}),
            *(frames.dataset.fingerprint for frames in (source.train, source.validation)),
        ]
        for source in sources
    ]
    digest = hashlib.sha256()
    for _, weight in sorted(base.weights.items()) if base else ():
        digest.update(weight.float().numpy().tobytes())
    return identity | {"starting model": digest.hexdigest()}


def _finished(
    model: Model,
    weights: dict[str, torch.Tensor],
    config: Config,
    sources: Sequence[Source],
    base: Model | None,
) -> Model:
    """The model to save: these weights, without the heads that only helped."""
    dropped = {source.options.head for source in sources if not source.options.keep_head}
    heads = {name: head for name, head in model.heads.items() if name not in dropped}
    provenance = {
        "name": config.output.name,
        "trained_with": f"limpet {__version__}",
        "training_data": [Path(source.train.dataset.name).name for source in sources],
    }
    if base is not None:
        provenance["fine_tuned_from"] = base.name
        if REPLAY_HEAD in heads:
            heads[REPLAY_HEAD].theory = base.heads[base.head_name(config.start_head)].theory
    model = replace(model, heads=heads, provenance=provenance)
    shapes = weight_shapes(model.hypers, len(model.elements), model.target_sizes)
    return replace(model, weights={key: weights[key].detach().cpu() for key in shapes})


def _structures(frames: Frames) -> Iterator[Atoms]:
    for index in frames.indices.tolist():
        yield from frames.dataset.structures([index])


def _calibrate(
    model: Model, sources: Sequence[Source], config: Config, device: torch.device, report: Report
) -> None:
    for name, head in model.heads.items():
        own = [source for source in sources if source.options.head == name]
        samples = [source.train.sample(_COVARIANCE_FRAMES, each_element=50) for source in own]
        held_out = [
            (atoms, float(energy))
            for frames in (source.validation for source in own if not source.options.own_offsets)
            for atoms, energy in zip(
                _structures(frames), frames.dataset.energies[frames.indices], strict=True
            )
            if np.isfinite(energy)
        ]
        seen = (atoms for frames in samples for atoms in _structures(frames))
        try:
            head.uncertainty = fit_uncertainty(
                model, seen, held_out, head=name, seed=config.seed, device=device
            )
        except LimpetError as error:  # the weights are worth saving all the same
            report(f"Warning: the head {name} has no uncertainty: {error}")
