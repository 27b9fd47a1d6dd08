"""Where a graph meets the rest of a system that several processes share.

Such a graph has its own atoms first, and after them copies of their neighbours elsewhere. Its
pairs and edges likewise end with copies: those from a copied atom back to an own one. Results are
always for the own atoms alone.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Halo:
    """That of a whole system, which has no copies. `parallel.halo` has that of a part.

    Arrays have a row for each atom, or with `of_edges` for each edge. All parts of a system must
    make the same calls in the same order.
    """

    parts = 1
    copies = 0
    rows: NDArray[np.intp] = np.empty(
        0, np.intp
    )  # the own ones that other parts copy, part by part

    def of_edges(self, starts: NDArray[np.integer], neighbors: NDArray[np.integer]) -> "Halo":
        """The halo of edges chosen from the pairs, in their order and with every reverse."""
        return self

    def send(self, values: NDArray[Any]) -> NDArray[Any]:
        """Give the values of `rows`, and get those of the copies."""
        return values

    def send_back(self, values: NDArray[Any]) -> NDArray[Any]:
        """Give values for the copies, and get those for `rows`."""
        return values

    def sum(self, values: NDArray[Any]) -> NDArray[Any]:
        """Over the parts, element by element."""
        return values

    def max(self, values: NDArray[Any]) -> NDArray[Any]:
        return values

    def fill(self, values: NDArray[Any]) -> None:
        """Overwrite the copies with their owners' values."""
        if self.copies:
            values[-self.copies :] = self.send(values[self.rows])

    def hand_over(self, values: NDArray[Any]) -> None:
        """Overwrite the owners' values with their copies'. An edge has at most one copy."""
        if self.copies:
            values[self.rows] = self.send_back(values[-self.copies :])

    def pad(self, values: NDArray[Any]) -> NDArray[Any]:
        """The own rows, followed by zeros for the copies."""
        if not self.copies:
            return values
        zeros = np.zeros((self.copies, *values.shape[1:]), values.dtype)
        return np.concatenate([values, zeros])

    def extend(self, values: NDArray[Any]) -> NDArray[Any]:
        """The own rows, followed by the copies'."""
        values = self.pad(values)
        self.fill(values)
        return values

    def collect(self, values: NDArray[Any]) -> NDArray[Any]:
        """The own rows, to which the copies' are added in place: the adjoint of `extend`."""
        if not self.copies:
            return values
        np.add.at(values, self.rows, self.send_back(values[-self.copies :]))
        return values[: -self.copies]


WHOLE = Halo()
