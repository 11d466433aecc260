"""`local`: at each point, the mode of a polynomial model whose rows are weighted by nearness."""

from collections.abc import Mapping, Sequence
from functools import cache
from numbers import Real

import numpy as np
import pandas as pd
from scipy import optimize
from scipy.spatial import KDTree

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice, require_integer, warn
from bayesfound.base.records import record
from bayesfound.base.runtime import computing, progress_bar
from bayesfound.data.table import name_rows
from bayesfound.learners.nearest import kth_nearest
from bayesfound.learners.polynomials import FAR, KERNELS, LocalFits, coefficient_count
from bayesfound.learners.sample import Sample
from bayesfound.learners.smoother import Smoother

MOST_COEFFICIENTS = 21
_CHOOSING_ROWS = 5000
_NARROWEST, _WIDEST = 0.5, 16  # The scan's ends: in the rows' spacing, and in the columns' sds.
_LEAST_RADIUS = 1e-30  # Of the points' range, for rows that coincide.
_TRIALS_PER_COLUMN = 20
# These are in the logarithm of a bandwidth.
_RUNG = 0.7
_COMMON_SEARCH, _COLUMN_SEARCH = {"xatol": 0.01}, {"rhobeg": _RUNG, "tol": 0.03}
_BEYOND_SCAN = np.array([-3, 1])  # How far one column's may go.


def local(
    formula: str,
    data: object,
    *,
    bandwidth: float | Sequence[float] | Mapping[str, float] | None = None,
    degree: int = 1,
    kernel: str = "gaussian",
    event: object = None,
    missing: str = "drop",
) -> LocalFit:
    """Predict at x₀ by the b₀ that minimises Σ K(‖(xᵢ − x₀)/bandwidth‖)·(yᵢ − b₀ − bᵀ(xᵢ − x₀))².

    Parameters
    ----------
    bandwidth
        In the data's units: one number, or one for each column. By default it is the one with the
        least leave-one-out error.
    degree
        0 is Nadaraya–Watson, 1 local linear and 2 local quadratic.
    kernel
        For ``"gaussian"`` the bandwidth is a standard deviation, for ``"epanechnikov"`` and
        ``"tricube"`` the distance at which the weight reaches 0, and for ``"nearest"`` the number
        of rows, which weigh the same.
    event, missing
        As for `Model`.
    """
    require_choice("kernel", kernel, KERNELS)
    if require_integer("degree", degree, 0) > 2:
        raise BayesfoundError(f"degree must be 0, 1 or 2, not {degree}.")
    sample = Sample.read(formula, data, event, missing)
    if factors := [each.expression.text for each in sample.encodings if each.levels]:
        raise BayesfoundError(
            f"local() needs numbers, and {listing(factors)} holds labels. Fit each level apart, or "
            "use a Model with s(x, by=factor)."
        )
    if coefficient_count(len(sample.names), max(degree, 1)) > MOST_COEFFICIENTS:
        raise BayesfoundError(
            f"local() takes up to {MOST_COEFFICIENTS - 1} columns, or 5 with degree=2, and this "
            f"has {len(sample.names)}. Use knn() or gp()."
        )
    given = None if bandwidth is None else _checked(bandwidth, kernel, sample)
    for note in sample.notes:
        warn(note)
    return LocalFit(sample, given, int(degree), kernel)


def _checked(bandwidth: object, kernel: str, sample: Sample) -> Array:
    names, rows = sample.names, len(sample.rows)
    if isinstance(bandwidth, Mapping | pd.Series):
        bandwidth = [bandwidth.get(name) for name in names] if len(bandwidth) == len(names) else []
    values = np.ravel(np.array(bandwidth, object))
    is_valid = len(values) in (1, len(names)) and all(
        isinstance(v, Real) and not isinstance(v, bool) and 0 < float(v) < np.inf for v in values
    )
    if kernel == "nearest" and not (
        is_valid and (values == int(values[0])).all() and values[0] <= rows
    ):
        raise BayesfoundError(
            f"With kernel='nearest', bandwidth is a whole number of rows, from 1 to {rows:,}."
        )
    if not is_valid:
        raise BayesfoundError(
            f"bandwidth must be a positive number, or one for each of {listing(names)}; a date's "
            "is in days. Leave it out to have it chosen."
        )
    return np.broadcast_to(values.astype(float), len(names))


@record("fit/local", "sample bandwidth degree kernel", derived="labels=_labels")
class LocalFit(Smoother):
    """Local regression.

    Attributes
    ----------
    bandwidth
        By column, as given or as chosen.
    """

    def __init__(self, sample: Sample, bandwidth: Array | None, degree: int, kernel: str) -> None:
        super().__init__(sample)
        self.degree, self.kernel = degree, kernel
        # Centred, so that a large level costs the sums no digits.
        self._level = np.median(self._targets, axis=0, keepdims=True)
        with computing(0):
            self._fits = LocalFits(self._points, self._targets - self._level, kernel, degree)
            self._bandwidth = self._choose() if bandwidth is None else bandwidth
        self._tree = self._tree_at(self._bandwidth)

    @property
    def bandwidth(self) -> pd.Series:
        return pd.Series(self._bandwidth, self._sample.names, name="bandwidth")

    def _stored(self) -> dict[str, object]:
        settings = {"bandwidth": self._bandwidth, "degree": self.degree, "kernel": self.kernel}
        return {"sample": self._sample, **settings}

    def _refitted(self, sample: Sample) -> LocalFit:
        return LocalFit(sample, self._bandwidth, self.degree, self.kernel)

    def _describe(self) -> str:
        shape = ("constant (Nadaraya–Watson)", "linear", "quadratic")[self.degree]
        widths = "bandwidth " + ", ".join(
            f"{h:.4g} in {name}" for name, h in self.bandwidth.items()
        )
        widths = f"{self._bandwidth[0]:,.0f} rows" if self.kernel == "nearest" else widths
        return f"Local {shape} fit: {self._sample.formula}\n{self.kernel} kernel, {widths}"

    def _smooth(self, points: Array, targets: Array, own: Array | None) -> tuple[Array, Array]:
        fits, level = self._fits, self._level
        if targets is not self._targets:
            fits, level = (
                LocalFits(self._points, targets, self.kernel, self.degree),
                0 * targets[:1],
            )
        window = self._window(self._tree, self._bandwidth, points, own is not None)
        estimate, squares, _ = fits(points, *window, own, True)
        return estimate + level, squares

    def _leverages(self, own: Array) -> Array:
        window = self._window(self._tree, self._bandwidth, self._points[own], False)
        return self._fits(self._points[own], *window, None, True)[2]

    def _check_reach(self, points: Array, index: pd.Index) -> None:
        if self.kernel == "nearest":
            return
        distances = np.sqrt(self._window(self._tree, self._bandwidth, points, False)[1])
        is_gaussian = self.kernel == "gaussian"
        if (is_far := distances >= (FAR if is_gaussian else 1)).any():
            reach = f"{FAR:g} bandwidths" if is_gaussian else "the bandwidth"
            result = "is the mean of the few nearest, and its interval cannot be trusted"
            warn(
                f"No training row is within {reach} of {name_rows(index, is_far)}, so the "
                f"prediction {result if is_gaussian else 'is NaN'}. Widen the bandwidth, or use "
                "kernel='nearest'."
            )

    def _units(self, bandwidth: Array) -> Array:
        return np.ones((1, len(bandwidth))) if self.kernel == "nearest" else bandwidth[None]

    def _tree_at(self, bandwidth: Array) -> KDTree:
        return KDTree(
            (self._points - self._points[:1]) / self._units(bandwidth), balanced_tree=False
        )

    def _window(
        self, tree: KDTree, bandwidth: Array, points: Array, leaves_one_out: bool
    ) -> tuple[Array, Array]:
        """Return each point's bandwidths, and its squared distance in those to the nearest row."""
        scaled = (points - self._points[:1]) / self._units(bandwidth)
        rank = min((int(bandwidth[0]) if self.kernel == "nearest" else 1) + leaves_one_out, tree.n)
        offsets = self._points[kth_nearest(tree, scaled, rank)] - points
        radii = np.linalg.norm(offsets / self._units(bandwidth), axis=1, keepdims=True)
        if self.kernel != "nearest":
            return np.broadcast_to(bandwidth, points.shape), radii[:, 0] ** 2
        least = _LEAST_RADIUS * (np.ptp(self._points) or 1)
        return np.broadcast_to(np.maximum(radii, least), points.shape), np.zeros(len(points))

    def _choose(self) -> Array:
        """Scan a common multiple of the columns' sds from wide to narrow, then refine each."""
        (rows, dimensions), is_counted = self._points.shape, self.kernel == "nearest"
        if rows < 3:
            raise BayesfoundError("Choosing a bandwidth needs 3 rows. Give one.")
        own = self._some_rows(_CHOOSING_ROWS)
        points, truth = self._points[own], self._targets[own] - self._level
        sd = np.where(np.ptp(self._points, axis=0) > 0, self._points.std(axis=0), 1)
        fewest = min(rows - 1, coefficient_count(dimensions, self.degree) + 1)
        narrowest = _NARROWEST * rows ** (-1 / dimensions)
        ends = np.log([fewest, rows - 1] if is_counted else [narrowest, _WIDEST])

        def bandwidth(logs: Array | float) -> Array:
            return np.round(np.exp(logs) + 0 * sd) if is_counted else sd * np.exp(logs)

        with progress_bar(None, "Choosing the bandwidth") as bar:

            @cache
            def error(*widths: float) -> float:
                window = self._window(
                    self._tree_at(np.array(widths)), np.array(widths), points, True
                )
                estimate = self._fits(points, *window, own, False)[0]
                bar.update()
                # A row with no other in reach counts as predicted by the overall median.
                return float(np.square(truth - np.nan_to_num(estimate)).mean())

            def score(logs: Array | float) -> float:
                return error(*bandwidth(logs))

            rungs = np.linspace(ends[1], ends[0], 2 + int(np.ptp(ends) / _RUNG))
            best = int(np.argmin([score(rung) for rung in rungs]))
            near = rungs[min(best + 1, len(rungs) - 1)], rungs[max(best - 1, 0)]
            found = optimize.minimize_scalar(score, bounds=near, options=_COMMON_SEARCH).x
            logs = np.full(dimensions, min(found, rungs[best], key=score))
            if dimensions > 1 and not is_counted:
                logs = optimize.minimize(
                    lambda at: score(at) / (score(logs) or 1),
                    logs,
                    method="COBYLA",
                    bounds=[tuple(ends + _BEYOND_SCAN)] * dimensions,
                    options={**_COLUMN_SEARCH, "maxiter": _TRIALS_PER_COLUMN * dimensions},
                ).x
        return bandwidth(logs)
