"""Summaries of draws, of their importance weights and of their scores."""

from typing import Literal

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array


def summarise(values: Array, prob: float) -> Array:
    """Return each row's mean, sd and central interval, shape (rows, 4). Overwrites `values`."""
    count = values.shape[1]
    summary = np.empty((len(values), 4))
    # np.quantile's result, by selection rather than by its much slower several-point partition.
    position = (1 - prob) / 2 * (count - 1)
    depth, share = int(position) + 1, position % 1
    with np.errstate(over="ignore", invalid="ignore"):
        for column, sign in ((2, 1), (3, -1)):
            values.partition(min(depth, count - 1), axis=1)
            inner, outer = values[:, min(depth, count - 1)], values[:, :depth].max(axis=1)
            summary[:, column] = sign * np.where(
                inner > outer, outer + share * (inner - outer), outer
            )
            np.negative(values, out=values)
        # Last, since a heavy tail's mean would swallow the other values' digits.
        summary[:, 0] = values.mean(axis=1)
        values -= summary[:, :1]
        summary[:, 1] = np.sqrt(np.einsum("ij,ij->i", values, values) / max(count - 1, 1))
    return summary


MIDDLE_SHARES = special.ndtr([-1.0, 0.0, 1.0])


def median_and_spread(values: Array, is_whole: bool = False) -> Array:
    """Return each row's median and half its middle 68%, which for a normal is its sd."""
    method: Literal["inverted_cdf", "linear"] = "inverted_cdf" if is_whole else "linear"
    with np.errstate(invalid="ignore"):
        low, median, high = np.quantile(values, MIDDLE_SHARES, axis=-1, method=method)
        return np.stack([median, (high - low) / 2], axis=-1)


def log_mean_exp(values: Array) -> Array:
    """Return log mean exp of each row, several times faster than SciPy's general logsumexp."""
    top = np.nan_to_num(values.max(axis=1), posinf=0, neginf=0)
    gaps = values - top[:, None]
    with np.errstate(divide="ignore", over="ignore"):
        return top + np.log(np.exp(gaps, out=gaps).mean(axis=1))


def normalised(log_weights: Array) -> Array:
    """Return importance weights that sum to 1; equal ones if all are impossible."""
    return special.softmax(np.maximum(log_weights, -1e300))


def efficiency(log_weights: Array) -> float:
    """Return the effective sample size of importance weights, as a share of their number."""
    return 1 / float(np.square(normalised(log_weights)).sum()) / len(log_weights)


def error_of_total(scores: Array, counts: Array | None = None) -> float:
    """Return the standard error of a sum of scores, each taken `counts` times."""
    counts = np.ones(len(scores)) if counts is None else counts
    total = counts.sum()
    squares = np.square(scores - scores @ counts / total) @ counts
    return float(np.sqrt(squares * total / (total - (total > 1))))
