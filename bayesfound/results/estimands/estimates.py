"""`Estimates`: labelled answers that can be summarised, and contrasted again."""

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesfound.base import limits
from bayesfound.base.errors import BayesfoundError, listing, require_choice, require_share
from bayesfound.results.estimands.contrasts import SCALES, cell_weights, level_weights, ratios
from bayesfound.results.estimands.curves import STATISTICS, Curves
from bayesfound.results.tables import summary_text

if TYPE_CHECKING:
    import xarray as xr
    from matplotlib.figure import Figure

_PRINTED_ROWS, _LINE_WIDTH = 60, 100


class Estimates:
    """What `means`, `slopes`, `poststratify` and `hypothesis` return.

    Attributes
    ----------
    probability
        How probable a hypothesis is, if it is a comparison; otherwise None.
    """

    plot: Callable[..., "Figure"]

    def __init__(
        self,
        curves: Curves,
        cells: pd.DataFrame,
        title: str,
        *,
        scale: str | None = None,
        ratio_remedy: str = "",
        probability: float | None = None,
    ) -> None:
        """`cells` has a categorical column for each label. `scale` is that of the last contrast."""
        self._curves, self._cells, self._title = curves, cells, title
        self._scale, self._ratio_remedy, self.probability = scale, ratio_remedy, probability

    def summary(self, prob: float = 0.95, simultaneous: bool = False) -> pd.DataFrame:
        """Return each estimate, its sd and interval, and the chance that it is above 0.

        For a ratio, that is the chance that it is above 1. With `simultaneous`, the intervals hold
        all the values at once with probability `prob`.
        """
        (values,) = self._curves.summary(require_share("prob", prob), simultaneous, self._null)
        return pd.DataFrame(values[:, :5], self._index, STATISTICS[:5])

    def contrast(
        self,
        method: str | Mapping[Any, Any] = "pairwise",
        *,
        over: str | None = None,
        scale: str = "difference",
        reference: object = None,
    ) -> Estimates:
        """Compare the levels of one column, at each combination of the others, draw by draw.

        Parameters
        ----------
        method
            ``"pairwise"``, ``"reference"``, ``"consecutive"``, a dict of weights by label, or a
            dict of such dicts by name.
        over
            The column; by default the first that has several values.
        scale
            ``"difference"``, ``"ratio"`` or ``"odds_ratio"``. In a ratio, weights are powers.
        reference
            The level that the others are compared with; by default the first.
        """
        require_choice("scale", scale, SCALES)
        curves, over = self._curves, self._column(over, isinstance(method, Mapping))
        if not curves.draws.size:
            curves = replace(curves, roots=curves.roots[..., :0])
        levels = self._cells[over].cat.categories
        each = max(1, len(self._cells) // len(levels)) * max(1, curves.draws.shape[2])
        labels, weights = level_weights(method, levels, reference, scale != "difference", each)
        cells, weights = cell_weights(self._cells, over, labels, weights)
        if scale == "difference":
            curves = curves.combined(weights)
        else:
            self._require_ratios(scale)
            curves = curves.mapped(partial(ratios, weights, scale == "odds_ratio"), by_median=True)
            if np.isnan(curves.estimate).any() and not np.isnan(self._curves.estimate).any():
                curves = curves.warned(
                    "A ratio is NaN where it divides 0 by 0, or takes a root of a negative value."
                )
        title = f"{self._title}; {scale.replace('_', ' ')}s in {over}"
        return Estimates(curves, cells, title, scale=scale, ratio_remedy=self._ratio_remedy)

    @property
    def draws(self) -> "xr.DataArray":
        """The draws, with dimensions (chain, draw) and one for each column."""
        import xarray as xr

        (draws,), columns = self._curves.draws, dict(self._cells.items())
        if not draws.size:
            raise BayesfoundError("This fit has no draws. Use a Model's sample().")
        shape = [len(own.cat.categories) for own in columns.values()]
        limits.check_array(
            np.prod(shape, dtype=object) * draws.shape[1],
            "The draws of every combination",
            "Use fewer columns.",
        )
        values = np.full((*shape, draws.shape[1]), np.nan)
        values[tuple(own.cat.codes for own in columns.values())] = draws
        values = np.moveaxis(values, -1, 0).reshape(self._curves.chains, -1, *shape)
        coords = {"chain": np.arange(len(values)), "draw": np.arange(values.shape[1])}
        for name, own in columns.items():
            coords[f"{name}{'_' * (name in coords)}"] = own.cat.categories.to_numpy()
        return xr.DataArray(values, coords, list(coords), name="estimate")

    def __len__(self) -> int:
        return len(self._cells)

    def __repr__(self) -> str:
        return self._text(most=_PRINTED_ROWS)

    def _text(
        self,
        prob: float = 0.95,
        simultaneous: bool = False,
        with_notes: bool = True,
        most: int | None = None,
    ) -> str:
        table = summary_text(self.summary(prob, simultaneous), prob)
        notes = [textwrap.fill(note, _LINE_WIDTH) for note in dict.fromkeys(self._curves.notes)]
        title = self._title + "; simultaneous intervals" * simultaneous
        return "\n\n".join([title, table.to_string(max_rows=most), *notes * with_notes])

    @property
    def _null(self) -> float:
        """The value that means no effect."""
        return float(self._scale not in (None, "difference"))

    @property
    def _index(self) -> pd.Index:
        levels = [
            own.cat.categories[own.cat.codes].rename(name) for name, own in self._cells.items()
        ]
        return levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)

    def _column(self, over: str | None, may_be_single: bool) -> str:
        varied = [str(name) for name, own in self._cells.items() if len(own.cat.categories) > 1]
        if over is not None:
            require_choice("over", over, list(self._cells))
        over = over or (varied or list(self._cells))[0]
        if over not in varied and not may_be_single:
            remedy = (
                f"Choose over= from {listing(varied)}"
                if varied
                else "Name a column to compare, or give it several values with at="
            )
            raise BayesfoundError(f"There is only one value of {over} to contrast. {remedy}.")
        return over

    def _require_ratios(self, scale: str) -> None:
        if self._ratio_remedy:
            raise BayesfoundError(
                "These are on a log or a link's scale, where a ratio means nothing. Take a "
                f"difference, or {self._ratio_remedy}."
            )
        values = self._curves.estimate, self._curves.draws
        if scale == "odds_ratio" and any(((x < 0) | (x > 1 + 1e-9)).any() for x in values):
            raise BayesfoundError(
                "An odds ratio compares probabilities, and these are not all between 0 and 1. "
                "Use scale='ratio'."
            )
