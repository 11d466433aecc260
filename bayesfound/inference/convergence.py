"""Rank-normalised R-hat and effective sample size (Vehtari et al. 2021), for many series at once.

The values equal ArviZ's. They are computed here because every run checks itself, and ArviZ's
series-by-series version would take longer than a small model's whole posterior.
"""

from functools import lru_cache

import numpy as np
from scipy import fft, special

from bayesfound.base.arrays import Array

_FEWEST_DRAWS = 10


def convergence(series: Array) -> Array:
    """Return bulk ESS, tail ESS and R-hat, shape (3, k), of series shaped (k, chain, draw).

    They are NaN for a series that is constant, NaN or very short.
    """
    result = np.full((3, len(series)), np.nan)
    varies = np.ptp(series, axis=(1, 2)) > 0
    if not varies.any() or series.shape[2] < _FEWEST_DRAWS:
        return result
    series, half = series[varies], series.shape[2] // 2
    halves = np.concatenate([series[..., :half], series[..., -half:]], axis=1)
    pooled = np.sort(series.reshape(len(series), -1))[..., None, None]
    last = pooled.shape[1] - 1
    tails = [halves <= pooled[:, int(level * last)] for level in (0.05, 0.95)]
    bulk = _normal_scores(halves)
    median = np.median(halves, axis=(1, 2), keepdims=True)
    with np.errstate(invalid="ignore", divide="ignore"):
        sizes = _effective_size(np.concatenate([bulk, *tails])).reshape(3, -1)
        r_hat = np.maximum(_r_hat(bulk), _r_hat(_normal_scores(np.abs(halves - median))))
    result[:, varies] = sizes[0], sizes[1:].min(axis=0), r_hat
    return result


@lru_cache(maxsize=2)
def _score_table(count: int) -> Array:
    """The normal score of each rank from 1 to `count`, in steps of a half."""
    return special.ndtri((np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4))


def _normal_scores(series: Array) -> Array:
    """Replace values by the normal quantiles of their ranks; ties share their mean rank."""
    flat = series.reshape(len(series), -1)
    scores, table = np.empty_like(flat), _score_table(flat.shape[1])
    for values, out in zip(flat, scores, strict=True):
        order = values.argsort()
        edges = np.flatnonzero(np.diff(values[order], prepend=np.nan, append=np.nan))
        out[order] = np.repeat(table[edges[:-1] + edges[1:] - 1], np.diff(edges))
    return scores.reshape(series.shape)


def _r_hat(series: Array) -> Array:
    within = series.var(axis=2, ddof=1).mean(axis=1)
    between = series.mean(axis=2).var(axis=1, ddof=1)
    return np.sqrt(1 - 1 / series.shape[2] + between / within)


def _effective_size(series: Array) -> Array:
    """Sum the autocorrelations in pairs while these stay positive and falling (Geyer 1992)."""
    _, chains, draws = series.shape
    means, size = series.mean(axis=2), fft.next_fast_len(2 * draws, real=True)
    spectrum = fft.rfft(series - means[..., None], size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = fft.irfft(power, size)[:, :draws] / draws
    total = covariance[:, :1] + means.var(axis=1, ddof=1, keepdims=True)
    correlation = 1 - (covariance[:, :1] * draws / (draws - 1) - covariance) / total
    correlation[:, 0] = 1

    count, rows = (draws - 1) // 2, np.arange(len(series))
    even = correlation[:, : 2 * count : 2]
    pairs = even + correlation[:, 1 : 2 * count : 2]
    stop = np.minimum(np.logical_and.accumulate(pairs > 0, axis=1).sum(axis=1), count - 1)
    kept = np.cumsum(np.minimum.accumulate(pairs, axis=1), axis=1)[rows, stop - 1] * (stop > 0)
    last = np.where(pairs[rows, stop] >= 0, even[rows, stop], np.maximum(even[rows, stop], 0))
    time = np.maximum(2 * kept - 1 + last, 1 / np.log10(chains * draws))
    return chains * draws / np.where(total[:, 0] > 0, time, 1)
