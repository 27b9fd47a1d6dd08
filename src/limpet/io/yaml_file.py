"""The one reader of YAML: training configs, label settings and build recipes."""

import re
from pathlib import Path
from typing import Any

import yaml

from limpet.errors import LimpetError

MAX_BYTES = 100_000

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBERS = {
    "int": rf"[-+]?{_DIGITS}$",
    "float": rf"[-+]?(?:{_DIGITS}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?$",
}


class _Loader(yaml.SafeLoader):
    """Numbers are decimal. In YAML 1.1, 1e-4 is a text, 010 is 8 and 1:30 is 90."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # nested, a few of them stand for gigabytes
            raise _fault("aliases are not supported; write the value out", self.peek_event())
        return super().compose_node(parent, index)

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise _fault(f"the key {key.value!r} is given twice", key)
            seen.add(key.value)
        return mapping


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in kinds if tag in (f"{_TAG}bool", f"{_TAG}null")]
    for first, kinds in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(_pattern), list("-+.0123456789"))
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def _fault(cause: str, place: Any) -> yaml.YAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=place.start_mark)


def read_yaml(path: Path, example: str) -> dict[str, Any]:
    """A file's keys and values. `example` shows some, in the error for any other content."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise LimpetError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise LimpetError(f"{path}: it is over the limit of {MAX_BYTES:,} bytes for a YAML file")
    values = parse_yaml(data, str(path))
    if not isinstance(values, dict | None):
        raise LimpetError(f"{path}: expected keys and values, such as `{example}`")
    return values or {}


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """`origin` names the text in errors."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = "there is a tab; use spaces" if r"character '\t'" in cause else cause
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise LimpetError(f"{origin}{line}: {cause}") from None
    except yaml.reader.ReaderError:
        raise LimpetError(f"{origin}: it is not plain text in UTF-8; save it as that") from None
    except RecursionError:
        raise LimpetError(f"{origin}: it is nested too deeply") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:  # as from `!!int many`
        raise LimpetError(f"{origin}: a value does not fit its type ({error})") from None
