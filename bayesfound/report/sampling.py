"""Pictures of a posterior's diagnostics: chains, replicated data and leave-one-out."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.report.canvas import GREY, canvas, shortened
from bayesfound.results.checks.residuals import spread_ties
from bayesfound.results.fits.psis import LeftOut

_STEPS = np.linspace(0, 1, 101)
_BAND = special.ndtri(0.9995)  # Pointwise, so that a whole curve seldom leaves it by chance.
_MOST_TRACED = 500
_FEWEST_BINS, _MOST_BINS = 8, 40
_LEAST_EFFICIENCY = 0.25


def plot_chains(series: Mapping[str, Array], ess: pd.Series, diverging: Array) -> Figure:
    """Draw each parameter's trace, and its chains' ranks as a difference from uniform."""
    with canvas(2 * len(series), across=2, size=(5.4, 1.45)) as (figure, panel):
        for name, values in series.items():
            trace, ranks = panel(""), panel("")
            chains, length = values.shape
            kept = np.arange(0, length, -(-length // _MOST_TRACED))
            trace.plot(kept, values[:, kept].T, linewidth=0.5, alpha=0.7)
            if diverging.any():
                trace.plot(np.nonzero(diverging)[1], values[diverging], "k|", markersize=7)
            trace.set_title(shortened(name, 60), loc="left", fontsize="medium")
            shares = (values.argsort(axis=None).argsort().reshape(values.shape) + 0.5) / values.size
            # The band allows for some autocorrelation, but not so much as to excuse stuck chains.
            size = np.clip(np.nan_to_num(ess[name]) / chains, _LEAST_EFFICIENCY * length, length)
            _draw_uniformity(ranks, shares, size)
            ranks.set_title("ranks by chain", loc="left", fontsize="medium")
    return figure


def _draw_uniformity(axes: Axes, samples: Array, size: float) -> None:
    reach = _BAND * np.sqrt(_STEPS * (1 - _STEPS) / size)
    axes.fill_between(_STEPS, -reach, reach, color="0.92", linewidth=0)
    for values in samples:
        gaps = np.searchsorted(np.sort(values), _STEPS, "right") / len(values) - _STEPS
        axes.plot(_STEPS, gaps, linewidth=1)


def plot_replicates(sites: Sequence[tuple[str, Array, Array]]) -> Figure:
    """Draw the observed values' histogram and extremes among those of simulated tables."""
    with canvas(2 * len(sites), across=2, size=(5.4, 2.9)) as (figure, panel):
        for name, observed, simulated in sites:
            axes, (low, high) = panel("Distribution"), np.quantile(observed, [0.001, 0.999])
            is_whole = (simulated == np.round(simulated)).all()
            reach = 0.1 * (high - low) or 1.0
            bins = int(np.clip(len(observed) ** 0.5, _FEWEST_BINS, _MOST_BINS))
            edges = np.linspace(low - reach, high + reach, bins + 1)
            if is_whole:
                step = np.ceil((high - low + 1) / _MOST_BINS)
                least = min(observed.min(), max(0, low - 1))
                edges = np.arange(np.floor(least) - 0.5, high + step, step)
            counts = np.array([np.histogram(own, edges)[0] for own in simulated])
            lower, upper = np.quantile(counts, [0.025, 0.975], axis=0)
            axes.stairs(upper, edges, baseline=lower, fill=True, alpha=0.35, label="simulated, 95%")
            axes.stairs(np.histogram(observed, edges)[0], edges, color="black", label="observed")
            axes.set(xlabel=shortened(name), ylabel="observations")
            axes.legend(frameon=False)
            axes = panel("Mean and spread")
            axes.scatter(
                simulated.mean(axis=1), simulated.std(axis=1), s=14, alpha=0.6, linewidths=0
            )
            axes.plot(observed.mean(), observed.std(), "kX", markersize=9)
            axes.locator_params(axis="x", nbins=5)
            axes.set(xlabel="mean", ylabel="standard deviation")
    return figure


def plot_left_out(found: LeftOut) -> Figure:
    has_ranks = bool(np.isfinite(found.ranks).all())
    with canvas(1 + has_ranks, size=(5.4, 2.9)) as (figure, panel):
        axes, pareto_k = panel("Pareto k"), found.pareto_k.clip(max=3)
        is_high = pareto_k > found.good_k
        axes.axhline(found.good_k, color=GREY, linestyle="--")
        size = 10 if len(pareto_k) < 500 else 3
        axes.scatter(found.positions[~is_high], pareto_k[~is_high], s=size, linewidths=0)
        axes.scatter(found.positions[is_high], pareto_k[is_high], s=16, color="C3", linewidths=0)
        axes.set(xlabel="row", ylabel="k")
        if has_ranks:
            axes = panel("LOO-PIT")
            _draw_uniformity(axes, spread_ties(found.ranks)[None], len(pareto_k))
            axes.set(xlabel="probability integral transform", ylabel="ECDF − uniform")
    return figure
