"""Squared bias, variance and risk against complexity."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_LINES = {
    "risk": ("risk", {"color": "black", "marker": "o"}),
    "bias2": ("squared bias", {"color": "C0", "marker": "."}),
    "variance": ("variance", {"color": "C1", "marker": "."}),
    "noise": ("noise", {"color": "0.6", "linestyle": ":"}),
}


def plot_tradeoff(table: pd.DataFrame, axes: Axes | None) -> Figure:
    """Order the learners by their edf, if all have one, and name each with it."""
    has_edf = table["edf"].notna().all()
    table = table.sort_values("edf", kind="stable") if has_edf else table
    with plt.rc_context({"text.parse_math": False}):
        axes = axes or plt.figure(figsize=(7, 4.2), layout="constrained").add_subplot()
        places = np.arange(len(table))
        for column, (label, style) in _LINES.items():
            axes.plot(places, table[column], label=label, **style)  # type: ignore[arg-type]
        names = [
            f"{name}\n({edf:.3g})" if has_edf else str(name) for name, edf in table["edf"].items()
        ]
        is_crowded = len(names) * max(len(str(name)) for name in table.index) > 60
        axes.set_xticks(places, [n.replace("\n", " ") if is_crowded else n for n in names])
        axes.tick_params(axis="x", labelrotation=90 * is_crowded)
        # One wild learner must not flatten the rest.
        top = min(table["risk"].max(), 6 * table["risk"].median())
        label = "learner (effective degrees of freedom)" if has_edf else "learner"
        axes.set(xlabel=label, ylabel="mean squared error", ylim=(0, 1.08 * top or None))
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure
