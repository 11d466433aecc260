"""The scale on which a long-tailed column, such as an income, is evenly spread."""

from typing import NamedTuple

import numpy as np
from scipy import special

from bayesfound.arrays import Array

# The range over the narrowest stretch that holds a quarter of the values. That is 4 for a uniform
# sample and 10 to 15 for a normal one; for a lognormal with sd 1 it is 30 to 100.
_LONG_TAIL = 30.0
_QUANTILES = 97


class Asinh(NamedTuple):
    """t = asinh((x − centre)/width), which is linear near the centre and a logarithm far out."""

    centre: float
    width: float

    def __call__(self, x: Array) -> Array:
        return np.arcsinh((x - self.centre) / self.width)

    def inverse(self, t: Array) -> Array:
        return self.centre + self.width * np.sinh(t)


def evening_scale(distinct: Array) -> Asinh | None:
    """Return the transform that makes sorted values most nearly normal (Johnson's S_U fit).

    None unless they have a long tail.
    """
    count, quarter = len(distinct), max(len(distinct) // 4, 3)
    if count <= quarter:
        return None
    span = distinct[-1] - distinct[0]
    if span < _LONG_TAIL * (distinct[quarter:] - distinct[:-quarter]).min():
        return None
    # A few outliers say nothing of how the rest are spread.
    ranks = np.unique(np.round(np.linspace(0.02, 0.98, _QUANTILES) * (count - 1)).astype(int))
    values, scores = distinct[ranks], special.ndtri((ranks + 0.5) / count)
    centres = values[np.unique(np.linspace(0, len(values) - 1, 21).astype(int))]
    widths = np.geomspace(np.diff(values).min() / 4, np.ptp(values), 40)
    mapped = np.arcsinh((values - centres[:, None, None]) / widths[:, None])
    correlations = mapped @ (scores - scores.mean()) / mapped.std(axis=2)
    i, j = np.unravel_index(correlations.argmax(), correlations.shape)
    return Asinh(float(centres[i]), float(widths[j]))
