"""The picture of `map_vs_mcmc`."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from bayesfound.learners.agreement import GREATEST_SHIFT, RATIOS, Agreement
from bayesfound.report.canvas import canvas, shortened

_MOST_ROWS = 24


def worst_rows(table: pd.DataFrame, most: int) -> pd.DataFrame:
    """Keep the rows in which the mode is furthest off, in their order."""
    with np.errstate(divide="ignore"):
        badness = np.fmax(table["shift"].abs(), 2 * np.abs(np.log(table["width_ratio"])))
    return table.iloc[np.sort(np.argsort(-badness.fillna(0).to_numpy(), kind="stable")[:most])]


def plot_agreement(agreement: Agreement) -> Figure:
    curves = worst_rows(agreement.curves, _MOST_ROWS // 2)
    parameters = worst_rows(agreement.parameters, _MOST_ROWS - len(curves))
    table = pd.concat([own for own in (parameters, curves) if len(own)])
    rank, size = np.arange(len(table)), (5.2, 1 + 0.24 * len(table))
    with canvas(2, size=size) as (figure, panel):
        left, right = panel("Mode − posterior mean"), panel("Width of the mode's interval")
        sides = [
            (left, "shift", 0, (-GREATEST_SHIFT, GREATEST_SHIFT), "posterior standard deviations"),
            (right, "width_ratio", 1, RATIOS, "as a share of the posterior's"),
        ]
        for axes, column, ideal, (low, high), label in sides:
            values = table[column].to_numpy().clip(ideal - 4, ideal + 4)
            colors = np.where((values < low) | (values > high), "C3", "C0")
            axes.axvspan(low, high, color="0.92", zorder=0)
            axes.axvline(ideal, color="0.6", linewidth=0.8, zorder=0.5)
            axes.hlines(
                rank, ideal, np.nan_to_num(values, nan=ideal), colors=list(colors), linewidth=1
            )
            axes.scatter(values, rank, c=colors, s=22)
            axes.set(xlabel=label, ylim=(len(table) - 0.5, -0.5), yticks=[])
        left.set_yticks(rank, [shortened(name) for name in table.index])
    return figure
