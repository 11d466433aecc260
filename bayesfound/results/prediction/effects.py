"""An effect's values along a grid, with their bands and the probabilities of their signs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_integer
from bayesfound.base.names import resolve
from bayesfound.data.table import Values
from bayesfound.inference.summaries import median_and_spread, summarise
from bayesfound.results.prediction.grid import Domain, Grid

EFFECT_COLUMNS = pd.Index(["estimate", "sd", "lower", "upper", "p_positive", "p_negative"])


@dataclass(frozen=True, eq=False)
class Curves:
    """Values at some points, each of shape (classes or 1, points, ...).

    If `roots` has any columns, the values are `estimate` + `roots` @ (Student-t noise): exactly if
    `is_linear`, and else to first order. With neither roots nor draws, their uncertainty is
    unknown. `by_median` says that the draws need have no mean.
    """

    estimate: Array
    roots: Array
    draws: Array
    freedom: float = np.inf
    is_linear: bool = True
    by_median: bool = False

    def combined(self, weights: Any) -> Curves:
        def apply(values: Array) -> Array:
            return np.array([weights @ own for own in values])

        estimate, roots, draws = map(apply, (self.estimate, self.roots, self.draws))
        return replace(self, estimate=estimate, roots=roots, draws=draws)


@dataclass(frozen=True, eq=False)
class Estimand:
    """What an effect is of: a function of some `columns`, the first of which it runs along."""

    domain: Domain
    columns: tuple[str, ...]
    known: Sequence[str]  # The columns that may be set.
    evaluate: Callable[[Grid], Curves]
    classes: pd.Index | None = None
    held: Mapping[str, float] = field(default_factory=dict)


def build_grid(estimand: Estimand, at: Any, by: Any, derivative: int, relative_to: Any) -> Grid:
    domain, known = estimand.domain, {name: name for name in estimand.known}
    # The first column that can vary smoothly leads, as x does in f:x.
    columns = sorted(estimand.columns, key=domain.is_discrete)
    first = columns[0]
    listed = by if isinstance(by, list | tuple) else [] if by is None else [by]
    across = [resolve(name, known, "by") for name in listed]
    if first in across:
        raise BayesfoundError(f"The effect already runs along {first}. Give by another column.")
    if isinstance(at, pd.DataFrame):
        at = {name: values.unique() for name, values in at.items()}
    given = at if isinstance(at, Mapping) else {} if at is None else {first: at}
    given = {resolve(name, known, "at"): values for name, values in given.items()}
    grid = Grid.over(domain, columns, across, estimand.held, given)

    if relative_to is not None:
        others = across or [n for n in [*columns, *given] if n != first and domain.is_discrete(n)]
        if not isinstance(relative_to, Mapping):
            relative_to = {others[0] if others else first: relative_to}
        reference = _reference(domain, relative_to, grid.index.names)
        grid = grid.relative_to(reference, keeps_zeros=first in reference)
    if require_integer("derivative", derivative, 0) > 2:
        raise BayesfoundError(f"derivative must be 0, 1 or 2, not {derivative}.")
    if derivative and domain.is_discrete(first):
        raise BayesfoundError(
            f"{first} has levels, so it has no derivative. Compare them with relative_to=."
        )
    if derivative:
        grid = grid.differentiated(first, derivative, domain.extent(first, grid.points))
    return grid


def _reference(domain: Domain, given: Mapping[Any, Any], shown: Sequence[Any]) -> dict[str, Values]:
    if not given or not set(given).issubset(shown):
        raise BayesfoundError(f"relative_to must give a value to some of {listing(shown)}.")
    reference = {name: domain.read(name, value, "relative_to") for name, value in given.items()}
    if any(len(values) > 1 for values in reference.values()):
        raise BayesfoundError("relative_to takes one value of a column. Give just one.")
    return reference


def effect_frame(estimand: Estimand, grid: Grid, prob: float, simultaneous: bool) -> pd.DataFrame:
    curves = estimand.evaluate(grid).combined(grid.weights)
    if simultaneous and not curves.draws.size:
        raise BayesfoundError(
            "A simultaneous band needs draws, and this fit has none. Use a Model's sample()."
        )
    classes = range(len(curves.estimate))
    values = np.stack([_summary(curves, k, prob, simultaneous) for k in classes], -1)
    columns = EFFECT_COLUMNS
    if estimand.classes is not None:
        columns = pd.MultiIndex.from_product([columns, estimand.classes], names=[None, "class"])
    return pd.DataFrame(values.reshape(len(grid.index), -1), grid.index, columns)


def _summary(curves: Curves, k: int, prob: float, simultaneous: bool) -> Array:
    estimate, roots, draws = curves.estimate[k], curves.roots[k], curves.draws[k]
    result, freedom = np.full((len(estimate), len(EFFECT_COLUMNS)), np.nan), curves.freedom
    sd = np.linalg.norm(roots, axis=1)
    if roots.size and curves.is_linear:
        reach = special.stdtrit(freedom, (1 + prob) / 2) * sd
        with np.errstate(divide="ignore", invalid="ignore"):
            signs = special.stdtr(freedom, np.outer([1, -1], estimate / sd))
        signs[:, (sd == 0) & (estimate == 0)] = 0
        result[:, 1:] = np.column_stack([sd, estimate - reach, estimate + reach, *signs])
    elif draws.size:
        result[:, :4] = summarise(draws.copy(), prob)
        result[:, 4], result[:, 5] = (draws > 0).mean(axis=1), (draws < 0).mean(axis=1)
        if roots.size:
            result[:, 1] = sd
        if curves.by_median:
            estimate, result[:, 1] = median_and_spread(draws).T
        result[np.isnan(estimate)] = np.nan
    result[:, 0] = estimate
    if simultaneous:
        result[:, 2:4] = _band(draws, result[:, 2], result[:, 3], prob)
    return result


def _band(draws: Array, lower: Array, upper: Array, prob: float) -> Array:
    """Stretch the pointwise band about the median until it holds `prob` of the whole curves.

    Each side keeps its own length, so a skewed band stays skewed. It stops at the most extreme
    draws, and so within the range of a probability.
    """
    middle = np.clip(np.median(draws, axis=1), lower, upper)
    below, above, gaps = middle - lower, upper - middle, draws - middle[:, None]
    sides = np.where(gaps < 0, -below[:, None], above[:, None])
    ratios = np.divide(gaps, sides, out=np.zeros_like(gaps), where=sides != 0)
    stretch = max(1.0, np.quantile(np.fmax.reduce(ratios), prob))
    return np.column_stack(
        [
            np.clip(draws.min(axis=1), middle - stretch * below, lower),
            np.clip(draws.max(axis=1), upper, middle + stretch * above),
        ]
    )
