"""What a metatrain checkpoint says of itself: versions, hyperparameters, units and targets."""

import re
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
_UNITS = {"length": "a", "energy": "ev", "direct_forces": "ev/a", "direct_stress": "ev/a3"}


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
    """For each head, the target behind each of its quantities. The default head is first.

    A wrong unit of length or energy refuses the file. Other targets are just left out for one.
    """
    if not _has_unit(unit := dataset.get("length_unit"), "length"):
        raise ModelError(f"its unit of length is {_brief(unit)}; limpet needs angstrom")
    targets = section(dataset, "targets")
    heads: dict[str, dict[str, str]] = {}
    for name in sorted(targets, key=lambda name: (name != "energy", not _is_energy(name))):
        if _is_energy(name) or _is_custom_energy(name, targets[name]):
            unit = section(targets, name).get("unit")
            # metatrain adds no ZBL to an energy without a unit, and we add it to every head.
            if not _has_unit(unit, "energy") or (zbl and not unit):
                raise ModelError(f"the unit of {name!r} is {_brief(unit)}; limpet needs eV")
            heads[name] = {"energy": name}
    if not heads:
        raise ModelError(f"it predicts no energy in eV, only {_brief(list(targets))}")
    check_head_count(len(heads))
    for name in targets:
        base, slash, variant = name.partition("/")
        quantity, head = _DIRECT_TARGETS.get(base), heads.get(f"energy{slash}{variant}")
        if quantity and head and _has_unit(section(targets, name).get("unit"), quantity):
            head[quantity] = name
    return heads


def _is_energy(name: str) -> bool:
    return name.partition("/")[0] == "energy"


def _is_custom_energy(name: str, target: Any) -> bool:
    """Whether this is a single energy under a name of the user's, such as mtt::r2scan_energy."""
    match target:
        case Placeholder(state={"quantity": "energy", "unit": unit, "blocks_shape": dict(blocks)}):
            single = list(blocks.values()) == [[1]]
            return name.startswith("mtt::") and single and _has_unit(unit, "energy")
    return False


def _has_unit(unit: Any, quantity: str) -> bool:
    if unit is None or unit == "":  # undeclared: taken to be eV and Å
        return True
    spelling = re.sub(r"[ ^*]", "", unit.lower()) if isinstance(unit, str) else ""
    return re.sub("angstrom|å", "a", spelling) == _UNITS[quantity]


def _brief(value: Any) -> str:
    """A short repr of a value from the file, however large it is."""
    huge = isinstance(value, int) and value.bit_length() > 64
    plain = all(isinstance(item, str) for item in value) if isinstance(value, list) else False
    readable = plain or (isinstance(value, str | int | float | None) and not huge)
    return reprlib.repr(value) if readable else "unreadable"
