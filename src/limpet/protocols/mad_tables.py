"""Tables 4 and 5 of the MAD-1.5 paper: their rows, their sizes and the published errors."""

from dataclasses import dataclass

from limpet.evaluation.scores import TOTAL

Figures = tuple[float, float | None]  # MAE of the energy in meV/atom and of the forces in meV/Å


@dataclass(frozen=True)
class Row:
    frames: int  # in the data that the paper scored
    spellings: tuple[str, ...] = ()  # in the files, where they differ by more than case and dashes


@dataclass(frozen=True)
class Column:
    model: str
    theory: str  # of the model, and of the labels that it was scored against
    figures: dict[str, Figures]


@dataclass(frozen=True)
class Table:
    title: str
    source: str
    key: str  # of `atoms.info`, which holds a frame's row
    file_word: str  # in the name of its file, among the others of a download
    rows: dict[str, Row]
    tolerance: float  # the share by which a row's size may differ
    columns: tuple[Column, ...]

    def row_of(self, label: str) -> str:
        """The paper's name for a label in a file. Other labels stay as they are."""
        plain = label.lower().replace("_", "-")
        names = (n for n, row in self.rows.items() if plain in (n.lower(), *row.spellings))
        return next(names, label)


def _table(
    lines: list[tuple[str, Row, list[Figures]]],
    models: list[tuple[str, str]],
) -> tuple[dict[str, Row], tuple[Column, ...]]:
    rows = {name: row for name, row, _ in lines if name != TOTAL}
    columns = tuple(
        Column(model, theory, {name: figures[n] for name, _, figures in lines})
        for n, (model, theory) in enumerate(models)
    )
    return rows, columns


_MAD_MODELS = [("pet-mad-xs@1.5.0", "r2SCAN"), ("pet-mad-s@1.5.0", "r2SCAN")]

# The test set is a stratified tenth of Table 1, without monomers, dimers and trimers.
_MAD_ROWS, _MAD_COLUMNS = _table(
    [
        ("MC3D", Row(3334), [(12.16, 62.80), (4.07, 24.21)]),
        ("MC3D-rattled", Row(2921), [(13.01, 161.99), (4.47, 69.06)]),
        ("MC3D-random", Row(208), [(45.09, 190.05), (30.14, 92.54)]),
        ("MC3D-surface", Row(493), [(19.08, 117.84), (5.49, 51.93)]),
        ("MC3D-cluster", Row(865), [(19.43, 120.31), (11.14, 69.28)]),
        ("MC2D", Row(250), [(18.51, 68.93), (6.22, 32.17)]),
        ("SHIFTML-molcrys", Row(857), [(4.91, 60.69), (1.83, 24.30)]),
        ("SHIFTML-molfrags", Row(324), [(7.63, 52.87), (2.45, 23.94)]),
        ("MC3D-extended", Row(1156, ("mc3d-ext",)), [(18.83, 74.37), (11.11, 30.03)]),
        ("binary-random", Row(7358), [(23.57, 32.53), (16.91, 17.77)]),
        (
            "MC3D-random-extended",
            Row(540, ("mc3d-random-ext",)),
            [(41.43, 213.13), (30.64, 119.02)],
        ),
        (TOTAL, Row(18306), [(18.73, 86.45), (11.09, 36.81)]),
    ],
    _MAD_MODELS,
)

# The paper gives no sizes. These are second-hand counts of the PBEsol file, and recomputing it
# with r2SCAN may have lost some frames: hence the wider tolerance.
_BENCH_ROWS, _BENCH_COLUMNS = _table(
    [
        ("MAD-1", Row(360, ("mad",)), [(12.43, 76.60), (4.29, 31.88), (17.6, 65.1)]),
        ("MPtrj", Row(136), [(22.43, 118.07), (7.65, 50.80), (22.3, 77.9)]),
        ("MatBench", Row(555), [(36.86, 82.37), (14.66, 38.21), (31.3, None)]),
        ("Alexandria", Row(200), [(49.83, 80.05), (21.11, 39.84), (49.0, 66.8)]),
        ("OC2020", Row(78), [(27.32, 150.57), (7.51, 70.53), (18.3, 114.5)]),
        ("SPICE", Row(99), [(9.84, 72.99), (3.90, 36.96), (3.7, 59.5)]),
        ("MD22", Row(134), [(9.45, 84.53), (6.12, 43.79), (1.9, 65.6)]),
    ],
    [*_MAD_MODELS, ("pet-mad-s@1.0.2", "PBEsol")],
)

TABLES = {
    "mad": Table(
        title="the MAD-1.5 test set",
        source="Table 4 of the MAD-1.5 paper",
        key="subset",
        file_word="test",
        rows=_MAD_ROWS,
        tolerance=0.05,
        columns=_MAD_COLUMNS,
    ),
    "madbench": Table(
        title="MADBench",
        source="Table 5 of the MAD-1.5 paper",
        key="dataset",
        file_word="bench",
        rows=_BENCH_ROWS,
        tolerance=0.15,
        columns=_BENCH_COLUMNS,
    ),
}
