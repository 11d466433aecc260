"""`bias_variance`: where a learner's risk comes from, by simulation from a known truth."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, require_integer
from bayesfound.base.runtime import progress_bar
from bayesfound.model.latent_model import LatentModel
from bayesfound.results.fits.base import Fit
from bayesfound.results.prediction.extrapolation import expecting_extrapolation
from bayesfound.results.prediction.forecaster import Forecaster
from bayesfound.results.prediction.rows import Rows

Learner = Callable[[pd.DataFrame], Any]
_EDF_REPEATS = 10  # The edf varies little between repeats.


class Decomposition(pd.DataFrame):
    """A DataFrame with a row for each learner, whose `plot` draws the trade-off."""

    @property
    def _constructor(self) -> Callable[..., pd.DataFrame]:
        """Rounding or sorting keeps the plot; what lacks its columns is a plain DataFrame."""

        def construct(*arguments: Any, **keywords: Any) -> pd.DataFrame:
            table = pd.DataFrame(*arguments, **keywords)
            return Decomposition(table) if set(self.columns) <= set(table.columns) else table

        return construct


def bias_variance(
    learners: Mapping[Any, Learner],
    *,
    truth: Callable[[Any], Any],
    x: Any,
    noise: float,
    repeats: int = 200,
    seed: int | None = None,
    at: Any = None,
) -> Decomposition:
    """Split each learner's expected squared error on a new response, in two ways.

    risk = noise + bias2 + variance = noise + approximation + estimation. The approximation error
    is the least that any function in the span of a model's columns has. Other learners have no
    such class of functions, and for them it is `bias2`. `edf` measures the complexity.

    Parameters
    ----------
    learners
        Functions from a table to a fit, by name. The table has x's columns, and the response ``y``.
    truth
        The mean response, as a function of `x`.
    x
        The training inputs, the same in every repeat: a table, or an array for a column ``x``.
    noise
        The standard deviation of the Gaussian noise. The result's `noise` is its square.
    at
        The inputs at which the error is measured; by default `x`.
    """
    if not (isinstance(learners, Mapping) and learners and all(map(callable, learners.values()))):
        raise BayesfoundError(
            "Pass the learners by name, each a function from a table to a fit, as in "
            "{'line': lambda table: bf.Model('y ~ x', table).map()}."
        )
    if not isinstance(noise, Real) or not 0 <= float(noise) < np.inf:
        raise BayesfoundError(f"noise must be a standard deviation of at least 0, not {noise!r}.")
    repeats = require_integer("repeats", repeats, 2)
    seeds = np.random.SeedSequence(None if seed is None else require_integer("seed", seed, 0))
    inputs, means = _evaluated(truth, x)
    tests, wanted = (inputs, means) if at is None else _evaluated(truth, at)

    def decompose(name: object, learner: Learner) -> dict[str, float]:
        rng, edf = np.random.default_rng(seeds), []  # Every learner sees the same tables.
        bias, scatter = np.zeros((2, len(tests)))
        for count in range(1, repeats + 1):
            fit = learner(inputs.assign(y=means + rng.normal(0, float(noise), len(means))))
            errors = _estimates(name, fit, tests) - wanted
            scatter += (errors - bias) ** 2 * (count - 1) / count
            bias += (errors - bias) / count
            edf += [fit.edf.sum()] if count <= _EDF_REPEATS and hasattr(fit, "edf") else []
            bar.update()
        excess = float(np.mean(bias**2 + scatter / repeats))
        # The mean of the repeats has variance of its own, which is not bias.
        variance = min(excess, float(scatter.mean() / (repeats - 1)))
        least = _least_error(fit, tests, wanted)
        approximation = excess - variance if least is None else min(least, excess)
        return {
            "noise": float(noise) ** 2,
            "bias2": excess - variance,
            "variance": variance,
            "risk": float(noise) ** 2 + excess,
            "approximation": approximation,
            "estimation": excess - approximation,
            "edf": float(np.mean(edf)) if edf else np.nan,
        }

    with progress_bar(repeats * len(learners), "Simulating") as bar:
        rows = [decompose(name, learner) for name, learner in learners.items()]
    return Decomposition(rows, pd.Index(list(learners), tupleize_cols=False))


def _evaluated(truth: Callable[[Any], Any], x: Any) -> tuple[pd.DataFrame, Array]:
    is_table = isinstance(x, Mapping) or hasattr(x, "columns")
    if not callable(truth) or not (is_table or np.ndim(x) == 1):
        raise BayesfoundError("x must be a table or one array, and truth a function of it.")
    if is_table:
        table = pd.DataFrame(x.to_pandas() if hasattr(x, "to_pandas") else x)
    else:
        table = pd.DataFrame({"x": np.asarray(x)})
    if "y" in table.columns or table.empty:
        raise BayesfoundError("x needs rows, and no column y, which is the response's name.")
    try:
        means = np.asarray(truth(table.copy() if is_table else np.array(x)), float)
    except (TypeError, LookupError, AttributeError) as error:
        raise BayesfoundError(
            f"truth is given the whole {'table' if is_table else 'array'} of inputs, and failed "
            f"with: {error}. Write it with NumPy, and give x and at in the same form."
        ) from error
    if means.size not in (1, len(table)) or not np.isfinite(means).all():
        raise BayesfoundError(
            f"truth must return one finite number for each of the {len(table):,} rows."
        )
    return table, np.broadcast_to(means.ravel(), len(table))


def _estimates(name: object, fit: Any, tests: pd.DataFrame) -> Array:
    if not hasattr(fit, "predict"):
        raise BayesfoundError(
            f"The learner {name!r} returned a {type(fit).__name__}. Return a fit, as map() does."
        )
    if isinstance(fit, Forecaster) and (text := fit._response.expression.text) != "y":
        raise BayesfoundError(
            f"The learner {name!r} predicts {text}, and the truth is of y. Model y itself, with a "
            "link if need be."
        )
    with expecting_extrapolation():
        predicted = fit.predict(tests)
    values = np.ravel(predicted["estimate"] if isinstance(predicted, pd.DataFrame) else predicted)
    if len(values) != len(tests) or not np.isfinite(values).all():
        raise BayesfoundError(f"The learner {name!r} must predict one finite number for every row.")
    return values


def _least_error(fit: Any, tests: pd.DataFrame, wanted: Array) -> float | None:
    """Return the mean squared distance from the truth to a fit's class, if it has one."""
    if not isinstance(fit, Fit) or not (span := _span(fit._model, tests)):
        return None
    offset, columns = span
    columns = columns / np.maximum(np.linalg.norm(columns, axis=0, keepdims=True), 1e-300)
    rest = wanted - offset
    return float(np.mean((rest - columns @ np.linalg.lstsq(columns, rest)[0]) ** 2))


def _span(model: LatentModel, data: object) -> tuple[Array, Array] | None:
    """Return an offset and columns whose combinations are all the means a model could fit.

    None if those are not a linear space of fixed columns.
    """
    is_fixed = not (model.indexed or model.has_network or model.width_places)
    if not is_fixed or model.family.scale_name != "identity":
        return None
    columns = model.matrix.columns(Rows.read(model, data).table)
    return columns.offset[:, 0], columns.dense[0]
