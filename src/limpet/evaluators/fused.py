"""The fast path on the CPU: threads replay the recorded stages on blocks of atoms."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from limpet.evaluators import recording
from limpet.evaluators.base import Evaluation, cutoffs_of, split_blocks
from limpet.graph.edges import forces_and_virials, select_edges
from limpet.graph.geometry import Floats, Integers
from limpet.graph.pairs import Pairs
from limpet.kernels.fused import attention
from limpet.kernels.fused.memory import Workspace
from limpet.kernels.fused.program import Layout, Program, Rows, needed
from limpet.kernels.fused.tape import EDGE_STARTS
from limpet.kernels.ops import Index
from limpet.kernels.threads import share, thread_count
from limpet.network.pet import PET

# Enough rows to repay reading the weights, and few enough to stay in the cache.
BLOCK_EDGES = 1_500
# Activations are kept for so many edges. Later blocks compute them again on the way back.
KEPT_EDGES = 24_000


class _Programs:
    """The ways to run one stage."""

    def __init__(self, stage: recording.Stage, arrays: Mapping[str, int]) -> None:
        forward, backward = stage.forward + stage.outputs, needed(stage.backward)
        used = {value for call in backward for value in call.values}
        kept = [value for call in stage.forward for value in call.results if value in used]
        self.kept = Layout(dict.fromkeys(kept))
        self.forward = Program(needed(forward), Layout(), arrays)
        self.forward_keeping = Program(needed(forward, kept), self.kept, arrays)
        self.backward_from_kept = Program(backward, self.kept, arrays)
        self.backward_recomputing = Program(needed(stage.forward + backward), Layout(), arrays)
        self.there_and_back = Program(needed(forward + backward), Layout(), arrays)


class FusedEvaluator:
    """Float32. One instance serves one call at a time, as it reuses its memory."""

    def __init__(self, network: PET, backward: bool) -> None:
        self._network, self._cutoffs = network, cutoffs_of(network.hypers)
        stages = recording.record(network, backward)
        self._arrays: dict[str, int] = defaultdict(lambda: len(self._arrays) + 1)
        self._stages = [_Programs(stage, self._arrays) for stage in stages]
        self._handed = [array for stage in stages for array in stage.handed]
        self._workspaces: dict[object, Workspace] = defaultdict(Workspace)

    def evaluate(
        self, pairs: Pairs, indices: Mapping[Index, Integers], seeds: Floats | None
    ) -> Evaluation:
        edges = select_edges(pairs, self._cutoffs)
        rows = {Rows.ATOMS: len(pairs.points), Rows.EDGES: len(edges.neighbors)}
        shape = (rows[Rows.ATOMS], self._network.num_features)
        features = {target: np.empty(shape, np.float32) for target in self._network.targets}
        geometry_g, weights_g = np.zeros_like(edges.geometry), np.zeros_like(edges.weights)
        arrays: dict[str, np.ndarray] = {
            **{str(name): index for name, index in indices.items()},
            **{recording.features_name(target): array for target, array in features.items()},
            "neighbor_element": indices["element"][edges.neighbors],
            EDGE_STARTS.name: edges.starts,
            recording.REVERSES.name: edges.reverses,
            recording.GEOMETRY.name: edges.geometry,
            recording.WEIGHTS.name: edges.weights,
            recording.GEOMETRY_G.name: geometry_g,
            recording.WEIGHTS_G.name: weights_g,
        }
        if seeds is not None:
            arrays[recording.SEEDS] = np.ascontiguousarray(seeds, dtype=np.float32)
        addresses = {name: array.ctypes.data for name, array in arrays.items()}
        for array in self._handed:
            size = rows[Rows(array.rows or 0)] * array.stride
            addresses[array.name] = self._workspaces[array.name].reserve(size)
        table = np.array([0, *(addresses[name] for name in self._arrays)], dtype=np.int64)

        self._sweep(edges.starts, table, backward=seeds is not None)
        if seeds is None:
            return Evaluation(dict(features))
        return Evaluation(dict(features), *forces_and_virials(pairs, edges, geometry_g, weights_g))

    def _sweep(self, edge_starts: Integers, addresses: np.ndarray, backward: bool) -> None:
        bounds = split_blocks(edge_starts, BLOCK_EDGES, thread_count())
        edge_bounds = edge_starts[bounds].tolist()
        # (atoms, edges, first atom, first edge), as a replay takes them.
        blocks = [
            (last - first, last_edge - first_edge, first, first_edge)
            for (first, first_edge), (last, last_edge) in pairwise(
                zip(bounds, edge_bounds, strict=True)
            )
        ]
        attention_size = attention.workspace_size(int(np.diff(edge_starts).max()))
        keeping = sum(edge + 2 * atom < KEPT_EDGES for _, _, atom, edge in blocks)
        keeping = max(keeping, thread_count())

        def run(stage: int, program: Program, unless_kept: Program) -> None:
            # One workspace for the stage, so that its size does not depend on where blocks end.
            kept = self._stages[stage].kept
            start = 0
            if program is not unless_kept:
                atoms, edges, atom, edge = blocks[:keeping][-1]
                start = self._workspaces[stage].reserve(kept.size(atom + atoms, edge + edges))

            def work(number: int, thread: int) -> None:
                block = blocks[number]
                chosen = program if number < keeping else unless_kept
                places = (
                    self._workspaces["scratch", thread].reserve(chosen.scratch.size(*block[:2])),
                    start + 4 * kept.size(*block[2:]),
                    self._workspaces["attention", thread].reserve(attention_size),
                )
                chosen.replay((*block, *places), addresses)

            share(work, len(blocks))

        *earlier, (last, final) = enumerate(self._stages)
        for number, stage in earlier:
            run(number, stage.forward_keeping if backward else stage.forward, stage.forward)
        turn = final.there_and_back if backward else final.forward
        run(last, turn, turn)
        if backward:
            for number, stage in reversed(earlier):
                run(number, stage.backward_from_kept, stage.backward_recomputing)
