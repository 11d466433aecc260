"""The default prior of factors and two-valued columns under a link.

Each step between two values is Normal(0, 2.5). Independent steps from a baseline would single that
level out, and in f*x would hold the levels together where x is 0, however far that is from the
data. So every pair of levels gets the same prior, and an interaction is made orthogonal to the
steps within it. Neither the baseline nor a column's origin then matters.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np
from scipy import linalg

from bayesfound.base.arrays import Array
from bayesfound.terms.base import Crossing


def correlate_steps(
    mixing: Array,
    moments: Array,
    crossings: Sequence[Crossing],
    stepped: Mapping[str, tuple[int, int]],
    others: Mapping[str | int, int],
) -> None:
    """Change, in place, a `mixing` whose default-prior steps are independent.

    `stepped` has each such column's row of `mixing` and its latent coordinate, by name. `others`
    has the coordinates of the other default-prior columns. `moments` stand for the columns.
    """
    steps = {each: [name for name in each.names if name in stepped] for each in crossings}
    steps = {each: names for each, names in steps.items() if names}

    def orthogonalise(slots: list[int], above: Sequence[Crossing]) -> None:
        lower = [each for each in steps if any(each.factors < own.factors for own in above)]
        if slots and (rows := [stepped[name][0] for each in lower for name in steps[each]]):
            overlap = np.linalg.lstsq(moments[:, rows], moments @ mixing[:, slots])[0]
            mixing[np.ix_(rows, slots)] -= overlap

    for each, names in steps.items():
        rows, slots = map(list, zip(*(stepped[name] for name in names), strict=True))
        places = np.flatnonzero([name in stepped for name in each.names])
        correlation = reduce(np.kron, map(_correlation, reversed(each.codings)))
        root = np.linalg.cholesky(correlation[np.ix_(places, places)])
        mixing[np.ix_(rows, slots)] = mixing[rows, slots][:, None] * root
        orthogonalise(slots, [each])
    orthogonalise(
        list(others.values()), [c for c in crossings if not others.keys().isdisjoint(c.names)]
    )


def _correlation(coding: Array) -> Array:
    """Return that of a factor's coefficients if its levels' own effects are independent."""
    levels, columns = coding.shape
    if columns in (1, levels):
        return np.eye(columns)
    centred = coding - coding.mean(axis=0)
    covariance = linalg.inv(centred.T @ centred)
    return covariance / np.sqrt(np.outer(*[np.diag(covariance)] * 2))
