"""Some estimated values with their joint uncertainty, and their summaries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, warn
from bayesfound.base.runtime import slices
from bayesfound.inference.summaries import median_and_spread, summarise

STATISTICS = ["estimate", "sd", "lower", "upper", "p_positive", "p_negative"]
DELTA_STEP = 1e-4  # In sds.
_WILD = 10  # sd over the middle's spread, at which the mean's error in 4,000 draws is a sixth.
_POINTS_AT_ONCE = 256


@dataclass(frozen=True, eq=False)
class Curves:
    """Values at some points, each of shape (classes or 1, points, ...).

    If `roots` has any columns, the values are `estimate` + `roots` @ (Student-t noise): exactly if
    `is_linear`, and else to first order. With neither roots nor draws, their uncertainty is
    unknown. With roots alone, it is known only point by point.
    """

    estimate: Array
    roots: Array
    draws: Array
    freedom: float = np.inf
    is_linear: bool = True
    by_median: bool = False  # Whether the draws need have no mean.
    is_exponential: bool = False  # Whether a few of them may carry their mean.
    is_mode: bool = False  # Whether `estimate` is the value at a mode, rather than a mean.
    chains: int = 1
    notes: tuple[str, ...] = ()

    @classmethod
    def of_draws(cls, draws: Array, chains: int, **traits: Any) -> Curves:
        with np.errstate(invalid="ignore", over="ignore"):
            return cls(draws.mean(axis=2), draws[..., :0], draws, chains=chains, **traits)

    @classmethod
    def stacked(cls, parts: Sequence[Curves]) -> Curves:
        """Join like curves, as if each were a class."""
        arrays = zip(*((own.estimate, own.roots, own.draws) for own in parts), strict=True)
        estimate, roots, draws = map(np.concatenate, arrays)
        return replace(parts[0], estimate=estimate, roots=roots, draws=draws)

    def rearranged(self, function: Callable[[Array], Array]) -> Curves:
        """Apply a linear function of the first two axes."""
        estimate, roots, draws = map(function, (self.estimate, self.roots, self.draws))
        return replace(self, estimate=estimate, roots=roots, draws=draws)

    def combined(self, weights: Any) -> Curves:
        return self.rearranged(lambda values: np.array([weights @ own for own in values]))

    def warned(self, note: str) -> Curves:
        """Issue a warning, and keep it for the print-out."""
        warn(note)
        return replace(self, notes=(*self.notes, note))

    def mapped(self, function: Callable[[Array], Array], by_median: bool) -> Curves:
        """Apply a smooth function, which maps (points, any) to (other points, any)."""

        def apply(values: Array) -> Array:
            return np.array([function(own) for own in values])

        with np.errstate(all="ignore"):
            centre, step, draws = (
                self.estimate[..., None],
                DELTA_STEP * self.roots,
                apply(self.draws),
            )
            roots = (apply(centre + step) - apply(centre - step)) / (2 * DELTA_STEP)
            is_plugged_in = self.is_mode or not draws.size
            estimate = apply(centre)[..., 0] if is_plugged_in else draws.mean(axis=2)
        by_median = (by_median or self.by_median) and not is_plugged_in
        return replace(
            self, estimate=estimate, roots=roots, draws=draws, is_linear=False, by_median=by_median
        )

    def summary(self, prob: float, simultaneous: bool, null: float = 0.0) -> Array:
        """Return the `STATISTICS`, shape (classes or 1, points, 6). Signs are about `null`."""
        if simultaneous and not self.draws.size:
            raise BayesfoundError(
                "A simultaneous band needs draws, and this fit has none. Use a Model's sample()."
            )
        result = np.full((*self.estimate.shape, len(STATISTICS)), np.nan)
        for k, own in enumerate(result):
            for part in slices(len(own), _POINTS_AT_ONCE):
                self._fill(own[part], (k, part), prob, null)
            if simultaneous:
                own[:, 2:4] = _band(self.draws[k], own[:, 2], own[:, 3], prob)
        return result

    def _fill(self, result: Array, place: tuple[int, slice], prob: float, null: float) -> None:
        estimate, roots, draws = self.estimate[place], self.roots[place], self.draws[place]
        result[:, 0], sd = estimate, np.linalg.norm(roots, axis=1)
        if roots.size and self.is_linear:
            reach = special.stdtrit(self.freedom, (1 + prob) / 2) * sd
            with np.errstate(divide="ignore", invalid="ignore"):
                signs = special.stdtr(self.freedom, np.outer([1, -1], (estimate - null) / sd))
            signs[:, (sd == 0) & (estimate == null)] = 0
            result[:, 1:] = np.column_stack([sd, estimate - reach, estimate + reach, *signs])
        elif draws.size:
            result[:, 1:4] = summarise(draws.copy(), prob)[:, 1:]
            result[:, 4], result[:, 5] = (draws > null).mean(axis=1), (draws < null).mean(axis=1)
            if self.by_median or self.is_exponential:
                middle = median_and_spread(draws)
                is_heavy = self.by_median | ~(result[:, 1] <= _WILD * middle[:, 1])
                result[is_heavy, self.is_mode : 2] = middle[is_heavy, self.is_mode :]
            if roots.size:
                result[:, 1] = sd
            result[np.isnan(draws).any(axis=1), 1:] = np.nan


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
