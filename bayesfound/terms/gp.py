"""``gp(a, b)``: a Gaussian process with covariance τ²·exp(−‖u − v‖²/2·width²).

Its columns φ(u) = L⁻¹k(centres, u), with LLᵀ the centres' kernel matrix, are orthonormal in the
kernel's space, so J = ‖β‖². The centres are those training points that the others do not already
determine. Far from them 1 − ‖φ‖² of the variance is left over, and a few further columns carry
it: random waves less what the centres explain of them, scaled to exactly that variance.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.errors import require_integer
from bayesfound.base.records import record
from bayesfound.data.table import Table
from bayesfound.formula.expressions import Call
from bayesfound.linalg.kernels import candidates, gaussian_kernel, kernel_times, pivoted_root
from bayesfound.linalg.triangular import invert
from bayesfound.terms.base import Training, check_lam, label_of, options
from bayesfound.terms.dictionary import InputSpace, Kernel, with_widths

EXACT_POINTS = 3000
LOW_RANK = 500  # The default number of centres, for more distinct points than that.
_WAVES = 16  # Each gives a cosine and a sine.
# The variance that may be left unexplained at a training point. A reach that varies needs room
# for a ridge, since centres that suit one reach are nearly redundant at a longer one.
_TOLERANCE = 1e-14
_RIDGE = 1e-11
_LEFT_OVER = 10  # The waves carry a variance only if it is this many times the ridge.


@record("term/gp", "label space lam reach typical most centres whitening frequencies")
@dataclass(frozen=True, eq=False)
class Process(Kernel):
    """Until it is `placed` it has one column, which costs nothing."""

    centres: Array
    whitening: AnyArray  # (centres, columns) L⁻ᵀ
    frequencies: Array  # (dimensions, waves)

    @property
    def width(self) -> int:
        return self.whitening.shape[1] + 2 * self.frequencies.shape[1]

    @property
    def description(self) -> str:
        return "Gaussian process" + f" on {len(self.centres):,} centres" * (self.width > 1)

    def columns(self, points: AnyArray) -> AnyArray:
        xp = namespace(points, self.whitening)
        points, centres = points / self.reach, self.centres.copy() / self.reach
        if not self.frequencies.size:
            return kernel_times(points, centres, self.whitening[:, 0])[:, None]
        known = gaussian_kernel(points, centres) @ self.whitening
        left = 1 - xp.square(known).sum(axis=1, keepdims=True)
        is_left = left > _LEFT_OVER * _ridge(known, len(centres))
        if xp is np and not is_left.any():
            return xp.hstack([known, xp.zeros((len(points), 2 * self.frequencies.shape[1]))])
        waves = self._waves(points) - known @ (self.whitening.T @ self._waves(centres))
        share = xp.where(is_left, left, 1) / (xp.square(waves).sum(axis=1, keepdims=True) + 1e-12)
        return xp.hstack([known, is_left * xp.sqrt(share) * waves])

    def copies_rows(self, table: Table) -> bool:
        return True

    def _waves(self, points: AnyArray) -> AnyArray:
        xp, phases = namespace(points), points @ self.frequencies.copy()
        return xp.hstack([xp.cos(phases), xp.sin(phases)])

    def at(self, reach: AnyArray) -> Self:
        xp, centres = namespace(reach), self.centres.copy() / reach
        kernel = gaussian_kernel(centres, centres)
        root = xp.linalg.cholesky(kernel + _ridge(kernel, len(kernel)) * xp.eye(len(kernel)))
        return replace(self, reach=reach, whitening=invert(root.T))

    def placed(self, table: Table, reach: float, most: int | None = None) -> Self:
        points, is_all = candidates(self.inputs(table), max(EXACT_POINTS, self.most or 0))
        centres, root = pivoted_root(points / reach, _RIDGE if self.typical else _TOLERANCE)
        count = min(most or len(root), self.most or (len(root) if is_all else LOW_RANK))
        return replace(
            self,
            reach=reach,
            centres=reach * centres[:count],
            whitening=invert(root[:count, :count].T),
            frequencies=np.random.default_rng(0).standard_normal((points.shape[1], _WAVES)),
        )

    def through(self, centres: Array, weights: Array) -> Self:
        return replace(
            self, centres=centres, whitening=weights[:, None], frequencies=self.frequencies[:, :0]
        )


def _ridge(like: AnyArray, count: int) -> float:
    """Return what keeps a kernel matrix positive definite in this array's precision."""
    return max(_RIDGE, 4 * count * float(np.finfo(like.dtype).eps))


def learn_gp(call: Call, training: Training) -> Process:
    given = options(call, {"width": None, "lam": None, "k": None})
    lam, most = check_lam(call, given["lam"]), given["k"]
    space, reach, typical = with_widths(call, InputSpace.learn(call, training), given["width"], lam)
    if most is not None:
        most = require_integer(f"In {call.text}, k", most, 1)
        limits.check_columns(most, call.text, "Give a smaller k.")
    origin = np.zeros((1, len(space.centre)))
    return Process(
        label_of(call), space, lam, reach, typical, most, origin, np.ones((1, 1)), origin.T[:, :0]
    )
