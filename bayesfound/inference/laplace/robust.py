"""Linear fits that pass close to many rows, whatever the other rows do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array

_SHARE = 0.3  # A fit is judged by this quantile of its residuals, so a large minority can make one.
_STEPS = 25
_MOST_STARTS, _WORK = 48, 10**7  # Random starts, each of which costs rows × columns².
_APART = 2.0  # In residual sds: enough to turn some row into an outlier.
_CENTRAL_SHARES = 0.5, 0.8  # Of the least outlying rows, which make a start.
_FAINT_WEIGHT, _MASKED_WEIGHT, _RIDGE = 1e-6, 1e-9, 1e-12
_TOLERANCE = 0.05  # In residual sds.
_LOOSEST = 1.5  # A residual sd, over that of least squares.


class RobustFit(NamedTuple):
    coefficients: Array
    fitted: Array
    sd: float  # Of the residuals of the rows that it fits.

    def is_apart_from(self, fitted: Array) -> bool:
        return bool(np.abs(self.fitted - fitted).max() > _APART * self.sd)


def robust_fits(columns: Array, targets: Array, counts: Array) -> list[RobustFit]:
    """Return the distinct local optima of a redescending fit, tightest first.

    They are reached from the rows that are least outlying, and from random sets of just enough
    rows (Rousseeuw and Van Driessen 2006). None is looser than least squares by much.
    """
    rows, width = columns.shape
    far = outlyingness(columns)
    starts = [
        own <= np.quantile(own, q) for own in (far, outlyingness(targets)) for q in _CENTRAL_SHARES
    ]
    ranks = np.random.default_rng(0).random((min(_WORK // (rows * width**2), _MOST_STARTS), rows))
    starts += list(ranks.argsort(axis=1) < width)
    # The other rows keep a little weight, for the columns on which the chosen ones are constant.
    weights = counts * np.where(starts, 1, _FAINT_WEIGHT / (1 + far) ** 2)
    fitted = least_squares(columns, targets, weights) @ columns.T
    for _ in range(_STEPS):
        sds, before = _tight_sd(targets - fitted, counts)[:, None], fitted
        weights = counts / (1 + np.square((targets - fitted) / sds)) ** 2  # Geman and McClure's.
        fitted = (coefficients := least_squares(columns, targets, weights)) @ columns.T
        if (is_settled := (np.abs(fitted - before) < _TOLERANCE * sds).all(axis=1)).all():
            break
    plain = least_squares(columns, targets, counts[None]) @ columns.T
    sds, (loosest,) = (_tight_sd(targets - each, counts) for each in (fitted, plain))
    is_settled[sds.argmin()] = True
    order = [i for i in np.argsort(sds) if is_settled[i] and sds[i] < _LOOSEST * loosest]
    return distinct([RobustFit(coefficients[i], fitted[i], float(sds[i])) for i in order])


def subset_fits(columns: Array, targets: Array, counts: Array, masks: Array) -> list[RobustFit]:
    """Return the least-squares fit to the rows of each mask."""
    weights = counts * np.where(masks, 1, _MASKED_WEIGHT)
    coefficients = least_squares(columns, targets, weights)
    fitted = coefficients @ columns.T
    sds = np.sqrt(np.average(np.square(targets - fitted), axis=1, weights=weights))
    return list(map(RobustFit, coefficients, fitted, sds.tolist(), strict=True))


def distinct(fits: Sequence[RobustFit]) -> list[RobustFit]:
    kept: list[RobustFit] = []
    for fit in fits:
        if all(fit.is_apart_from(other.fitted) for other in kept):
            kept.append(fit)
    return kept


def least_squares(columns: Array, targets: Array, weights: Array) -> Array:
    """Return shape (fits, columns), for weights of shape (fits, rows)."""
    weighted = columns.T * weights[:, None]
    gram = weighted @ columns
    np.einsum("fjj->fj", gram)[:] += _RIDGE * np.einsum("fjj->fj", gram) + 1e-100
    return np.linalg.solve(gram, (weighted @ targets)[..., None])[..., 0]


def _tight_sd(residuals: Array, counts: Array) -> Array:
    """Return the sd of the normal that has each fit's `_SHARE` quantile of absolute residuals."""
    sizes, weights = np.abs(residuals), None if np.ptp(counts) == 0 else counts
    low = np.quantile(sizes, _SHARE, axis=1, method="inverted_cdf", weights=weights)
    return np.maximum(low / special.ndtri((1 + _SHARE) / 2), 1e-9 * sizes.mean(axis=1) + 1e-100)


def outlyingness(values: Array) -> Array:
    """Return each row's greatest distance from a column's median, in that column's usual ones."""
    gaps = np.abs(values - np.median(values, axis=0)).reshape(len(values), -1)
    usual = np.quantile(gaps, 0.5, axis=0)
    return (gaps / np.where(usual > 1e-9 * gaps.max(axis=0), usual, np.inf)).max(axis=1)
