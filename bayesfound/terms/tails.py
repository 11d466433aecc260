"""The scale on which a long-tailed column, such as an income, is evenly spread."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array

# The range over the narrowest stretch that holds a quarter of the rows. That is 4 for a uniform
# sample and 10 to 15 for a normal one; for a lognormal with sd 1 it is 30 to 100.
_LONG_TAIL = 30.0
_FITTED_SHARES = np.linspace(0.02, 0.98, 97)
_CENTRES, _WIDTHS = 21, 40  # The grid of transforms that are tried.
_SPIKE = 4.0  # A value counts for at most this many times the rows of its commoner neighbour.


class Asinh(NamedTuple):
    """t = asinh((x − centre)/width), which is linear near the centre and a logarithm far out."""

    centre: float
    width: float

    def __call__(self, x: Array) -> Array:
        return np.arcsinh((x - self.centre) / self.width)

    def inverse(self, t: Array) -> Array:
        return self.centre + self.width * np.sinh(t)


def evening_scale(distinct: Array, counts: Array) -> Asinh | None:
    """Return the transform that makes a column most nearly normal (Johnson's S_U fit).

    `counts` says how many rows have each of its sorted values. None unless it has a long tail.
    """
    if len(distinct) <= 3:
        return None
    # Rounding ties neighbouring values alike. A lone spike, as of zeros, is not a shape to follow.
    neighbours = np.maximum(np.append(counts[1:], 0), np.append(0, counts[:-1]))
    counts = np.minimum(counts, _SPIKE * neighbours)
    shares = (np.cumsum(counts) - counts / 2) / counts.sum()
    quarter = max(0.25, 3 / counts.sum())
    starts = shares[shares + quarter <= shares[-1]]
    stretches = np.interp(starts + quarter, shares, distinct) - distinct[: len(starts)]
    if distinct[-1] - distinct[0] < _LONG_TAIL * stretches.min(initial=np.inf):
        return None
    # A few outliers say nothing of how the rest are spread.
    places = np.interp(_FITTED_SHARES, shares, np.arange(len(shares)))
    if len(ranks := np.unique(np.round(places).astype(int))) < 3:
        return None
    values, scores = distinct[ranks], special.ndtri(shares[ranks])
    centres = values[np.unique(np.linspace(0, len(values) - 1, _CENTRES).astype(int))]
    widths = np.geomspace(np.diff(values).min() / 4, np.ptp(values), _WIDTHS)
    mapped = np.arcsinh((values - centres[:, None, None]) / widths[:, None])
    correlations = mapped @ (scores - scores.mean()) / mapped.std(axis=2)
    i, j = np.unravel_index(correlations.argmax(), correlations.shape)
    return Asinh(float(centres[i]), float(widths[j]))
