"""What a metatrain checkpoint says of itself: versions, hyperparameters, units and targets."""

import reprlib
from typing import Any

from pydantic import ValidationError

from limpet.checkpoints.inert_pickle import Placeholder
from limpet.checkpoints.validation import check_head_count, describe
from limpet.errors import ModelError
from limpet.network.hypers import Hypers

VERSIONS = {"pet": range(10, 17), "llpr": range(3, 5)}

# The PET version that added each hyperparameter, and the value that older files behave as.
_ADDED = {
    "attention_temperature": (11, 1.0),
    "adaptive_cutoff_method": (12, "grid"),
    "system_conditioning": (15, False),
    "max_charge": (15, 10),
    "max_spin_multiplicity": (15, 10),
}
# metatrain reads these in any letter case.
_SPELLINGS = {name.lower(): name for name in ("Bump", "Cosine", "SwiGLU", "SiLU", "grid", "solver")}

_DIRECT_TARGETS = {
    "non_conservative_forces": "direct_forces",
    "non_conservative_force": "direct_forces",
    "non_conservative_stress": "direct_stress",
}
_UNITS = {"length": "A", "energy": "eV", "direct_forces": "eV/A", "direct_stress": "eV/A^3"}


def section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    """The dictionary under `key`, or the attributes of the object there."""
    value = parent.get(key)
    if isinstance(value, Placeholder):
        value = value.state
    if not isinstance(value, dict):
        raise ModelError(f"it has no readable {key!r}")
    return value


def read_version(checkpoint: dict[str, Any], architecture: str) -> int:
    found = checkpoint.get("architecture_name")
    if found != architecture:
        raise ModelError(
            f"its architecture is {_brief(found)}; limpet reads PET, bare or with LLPR"
        )
    version, known = checkpoint.get("model_ckpt_version"), VERSIONS[architecture]
    if type(version) is not int or version not in known:
        newer = type(version) is int and version > known[-1]
        advice = "a newer limpet may read it" if newer else "metatrain can upgrade older files"
        raise ModelError(
            f"it has {architecture.upper()} checkpoint version {_brief(version)}, and limpet reads "
            f"{known[0]} to {known[-1]}; {advice}"
        )
    return version


def read_hypers(stored: dict[str, Any], version: int) -> tuple[Hypers, bool]:
    """The network's hyperparameters, and whether it has the ZBL core."""
    if section(stored, "long_range").get("enable") is not False:
        raise ModelError("it uses long-range features ('long_range'), which limpet does not have")
    values = {key: value for key, (added, value) in _ADDED.items() if version < added}
    if version < 14:
        values["cutoff_width_adaptive"] = stored.get("cutoff_width")
    for key, value in stored.items():
        values[key] = _SPELLINGS.get(value.lower(), value) if isinstance(value, str) else value
    del values["long_range"]
    zbl = values.pop("zbl", None)
    if not isinstance(zbl, bool):
        raise ModelError("the hyperparameter 'zbl' is missing or is not true or false")
    # Our defaults are not metatrain's, so they must not fill a gap.
    if missing := [key for key in Hypers.model_fields if key not in values]:
        raise ModelError(f"the hyperparameter {missing[0]!r} is missing")
    try:
        return Hypers.model_validate(values), zbl
    except ValidationError as error:
        raise ModelError(f"unsupported hyperparameter {describe(error)}") from None


def read_targets(dataset: dict[str, Any], zbl: bool) -> dict[str, dict[str, str]]:
    """For each head, the target behind each of its quantities. The default head is first."""
    _check_unit("length", "lengths", dataset.get("length_unit"))
    targets = section(dataset, "targets")
    heads: dict[str, dict[str, str]] = {}
    for name in sorted(targets, key=lambda name: (name != "energy", not _is_energy(name))):
        if _is_energy(name) or _is_custom_energy(name, targets[name]):
            heads[name] = {"energy": name}
    if not heads:
        raise ModelError(f"it predicts no energy, only {_brief(list(targets))}")
    check_head_count(len(heads))
    for name in targets:
        base, slash, variant = name.partition("/")
        if base in _DIRECT_TARGETS and (head := f"energy{slash}{variant}") in heads:
            heads[head][_DIRECT_TARGETS[base]] = name
    for quantities in heads.values():
        for quantity, name in quantities.items():
            unit = section(targets, name).get("unit")
            _check_unit(quantity, repr(name), unit)
            if zbl and quantity == "energy" and not unit:  # metatrain leaves such a target bare
                raise ModelError(f"it has ZBL, but {name!r} has no unit")
    return heads


def _is_energy(name: str) -> bool:
    return name.partition("/")[0] == "energy"


def _is_custom_energy(name: str, target: Any) -> bool:
    """Whether this is a single energy under a name of the user's, such as mtt::r2scan_energy."""
    match target:
        case Placeholder(state={"quantity": "energy", "blocks_shape": dict(blocks)}):
            return name.startswith("mtt::") and list(blocks.values()) == [[1]]
    return False


def _check_unit(quantity: str, what: str, unit: Any) -> None:
    if unit is None or unit == "":  # undeclared, which ASE's calculators also take as eV and Å
        return
    spelling = unit.lower().replace(" ", "") if isinstance(unit, str) else ""
    if spelling.replace("angstrom", "a").replace("å", "a") != _UNITS[quantity].lower():
        raise ModelError(f"the unit of {what} is {_brief(unit)}; limpet needs {_UNITS[quantity]}")


def _brief(value: Any) -> str:
    """A short repr of a value from the file, however large it is."""
    huge = isinstance(value, int) and value.bit_length() > 64
    plain = all(isinstance(item, str) for item in value) if isinstance(value, list) else False
    readable = plain or (isinstance(value, str | int | float | None) and not huge)
    return reprlib.repr(value) if readable else "unreadable"
