"""``rbf(a, b)``: Σ βⱼ exp(−‖u − cⱼ‖²/2·width²) on k centres, with J = ‖β‖²."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError, counted, require_integer
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call
from bayesfound.linalg.kernels import candidates, cluster_centres, gaussian_kernel, row_hashes
from bayesfound.terms.base import Training, check_lam, label_of, options
from bayesfound.terms.dictionary import InputSpace, Radial, with_widths

_CENTRES_PER_COLUMN = 25
_MOST_DEFAULT_CENTRES = 100


@record("term/rbf", "label space lam reach typical centres")
@dataclass(frozen=True, eq=False)
class RadialBasis(Radial):
    centres: Array

    @property
    def width(self) -> int:
        return len(self.centres)

    @property
    def description(self) -> str:
        return counted(self.width, "Gaussian radial basis function")

    def columns(self, points: AnyArray) -> AnyArray:
        return gaussian_kernel(points / self.reach, self.centres.copy() / self.reach)

    def copies_rows(self, table: Table) -> bool:
        return bool(np.isin(row_hashes(self.centres), row_hashes(self.inputs(table))).any())

    def at(self, reach: AnyArray) -> Self:
        return replace(self, reach=reach)

    def placed(self, table: Table, reach: float, most: int | None = None) -> Self:
        return self.at(reach)


def learn_rbf(call: Call, training: Training) -> RadialBasis:
    given = options(call, {"k": None, "width": None, "lam": None})
    lam = check_lam(call, given["lam"])
    space, reach, typical = with_widths(call, InputSpace.learn(call, training), given["width"], lam)
    points = candidates(space.points(training.table), 2 * limits.COLUMNS)[0]
    count = min(len(points), _CENTRES_PER_COLUMN * points.shape[1], _MOST_DEFAULT_CENTRES)
    if given["k"] == "all":
        count = len(points)
    elif given["k"] is not None:
        count = require_integer(f"In {call.text}, k (unless it is 'all')", given["k"], 1)
    limits.check_columns(count, call.text, "Give a smaller k.")
    if count > len(points):
        raise BayesfoundError(
            f"{call.text} asks for {count} centres, but the data has only "
            f"{counted(len(points), 'distinct point')}. Lower k, or leave it out."
        )
    return RadialBasis(label_of(call), space, lam, reach, typical, cluster_centres(points, count))
