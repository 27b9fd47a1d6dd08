"""The figures of an evaluation. They are made without pyplot, which keeps global state."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from limpet.evaluation.metrics import GAUSSIAN_COVERAGE, UNITS, Floats
from limpet.evaluation.scores import Scores
from limpet.evaluation.text import number

_PANEL = 3.7  # inches; three fill the page
_BLUE, _GREY, _ORANGE = "#1f66ad", "#6b7480", "#d9730d"
_AXES = {
    "energy": ("Energy", "eV/atom"),
    "force": ("Force components", "eV/Å"),
    "stress": ("Stress components", "eV/Å³"),
}


def parity(scores: Scores, quantity: str) -> Figure:
    labels, predictions = points = scores.samples[quantity].points()
    (title, unit), errors = _AXES[quantity], scores.total[quantity]
    figure, axes = _panel(title, f"label ({unit})", f"prediction ({unit})")
    _scatter(axes, labels, predictions)
    low, high = float(points.min()), float(points.max())
    # On different energy zeros, equal axes would shrink the cloud to one dot.
    if high - low < 10 * max(np.ptp(labels), np.ptp(predictions)) or np.ptp(labels) == 0:
        margin = 0.05 * (high - low) or 0.05 * max(abs(high), 1.0)
        axes.set(xlim=(low - margin, high + margin), ylim=(low - margin, high + margin))
        axes.axline((low, low), slope=1, color=_GREY, linewidth=0.8, zorder=0)
    else:
        axes.set_title(f"{title} (axes differ)", fontsize=11, loc="left")
    axes.locator_params(nbins=5)
    axes.ticklabel_format(useOffset=False, scilimits=(-3, 5))
    axes.text(
        0.04,
        0.96,
        f"MAE {number(errors.mae)} {UNITS[quantity]}\nRMSE {number(errors.rmse)} {UNITS[quantity]}",
        transform=axes.transAxes,
        verticalalignment="top",
        fontsize=9,
        zorder=0,  # it must not hide an outlier
    )
    return figure


def uncertainty(scores: Scores) -> Figure:
    """Each frame's energy error against its predicted sigma, as in Figure 2 of the MAD paper."""
    sigmas, errors = map(_for_log_axis, scores.samples["uncertainty"].points())
    figure, axes = _panel(
        "Uncertainty against error", "predicted σ (meV/atom)", "energy error (meV/atom)"
    )
    axes.set(xscale="log", yscale="log", xlim=_decades(sigmas))
    axes.set(ylim=_decades(np.concatenate([sigmas, errors])))
    axes.minorticks_off()
    _scatter(axes, sigmas, errors)
    for n, style in zip(GAUSSIAN_COVERAGE, ("-", "--", ":"), strict=True):
        ends = np.array(axes.get_xlim())
        axes.plot(ends, n * ends, style, color=_ORANGE, linewidth=1, label=f"{n}σ")
    axes.legend(fontsize=9, loc="upper left", edgecolor="none")
    return figure


def coverage(scores: Scores) -> Figure:
    figure, axes = _panel("Calibration", "energy error within", "share of frames (%)")
    for shift, shares, colour, label in (
        (-0.2, scores.total.within_sigma or {}, _BLUE, "found"),
        (0.2, GAUSSIAN_COVERAGE, "#c3c9d1", "Gaussian"),
    ):
        places, heights = [n + shift for n in shares], [100 * s for s in shares.values()]
        bars = axes.bar(places, heights, width=0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    axes.set_xticks(list(GAUSSIAN_COVERAGE), [f"{n}σ" for n in GAUSSIAN_COVERAGE])
    axes.set(ylim=(0, 120), yticks=range(0, 101, 20))
    axes.legend(fontsize=9, loc="upper left", ncols=2, frameon=False)
    return figure


def _panel(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(_PANEL, _PANEL), layout="constrained", facecolor="white")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, fontsize=11, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    return figure, axes


def _scatter(axes: Axes, x: Floats, y: Floats) -> None:
    size, alpha = (16, 0.75) if len(x) < 500 else (8, 0.5) if len(x) < 5000 else (5, 0.35)
    axes.scatter(x, y, s=size, alpha=alpha, color=_BLUE, linewidths=0)


def _for_log_axis(values: Floats) -> Floats:
    """A few values near zero would stretch the axis by decades: they are drawn at a floor."""
    positive = values[values > 0] if values.any() else np.array([1e-3])
    return np.maximum(values, np.quantile(positive, 0.002, method="lower"))


def _decades(values: Floats) -> tuple[float, float]:
    low, high = np.log10([values.min() / 1.1, values.max() * 1.1])
    return 10 ** np.floor(low), 10 ** np.ceil(high)
