"""The ops that the network is written in. `plain.PlainOps` defines what each one computes."""

from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

from torch import Tensor

T = TypeVar("T")

# What a table can be looked up by. Each has a row per atom, but for the neighbour's element.
Index = Literal["element", "neighbor_element", "charge", "multiplicity"]

LANES = 16  # float32 numbers in one vector of the fused kernels
LAYER_NORM_EPSILON = 1e-5
SMALLEST_KEY_WEIGHT = 1e-15


@dataclass(frozen=True, eq=False)
class Linear:
    """x -> weight x + bias."""

    weight: Tensor  # (outputs, inputs)
    bias: Tensor | None = None  # (outputs,)


@dataclass(frozen=True)
class HeadLayout:
    """Where attention finds its heads: features are ordered (group, component, head in group).

    Interleaving the heads lets one vector instruction serve all heads of a group.
    """

    groups: int
    components: int  # the head size, padded with zeros until a group fills whole vectors
    heads_per_group: int  # divides LANES

    @property
    def width(self) -> int:
        return self.groups * self.components * self.heads_per_group


class Ops(Protocol[T]):
    """Ops on one block of centre atoms. A value has a row per atom or per edge of the block.

    Where an op takes `add`, that value is added to its result.
    """

    def lookup(self, table: Tensor, index: Index, add: T | None = None) -> T: ...
    def linear(self, x: T, linear: Linear, add: T | None = None) -> T: ...
    def add(self, x: T, y: T) -> T: ...
    def concatenate(self, x: T, y: T) -> T: ...
    def scale(self, x: T, factors: Tensor, shifts: Tensor | None = None) -> T: ...
    def silu(self, x: T) -> T: ...
    def gate(self, x: T, gate: T) -> T: ...
    def normalize(self, x: T, centered: bool) -> T: ...
    def divide_by_spread(self, x: T, of: T, centered: bool, shifts: Tensor) -> T: ...
    def attend(self, centers: T, edges: T, weight: T, layout: HeadLayout) -> tuple[T, T]: ...
    def pool(self, x: T, weight: T) -> T: ...
