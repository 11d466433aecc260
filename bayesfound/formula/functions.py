"""The functions that a formula may call. Nothing else is ever evaluated."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
from formulaic.transforms import basis_spline
from formulaic.transforms.contrasts import ContrastsRegistry
from scipy import special

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import require_integer

Frozen = tuple[str, dict[str, Any]]
"""The name of a function in `ELEMENTWISE`, and the learned keywords to call it with."""

_ROUNDING_SD = 1e-9  # Of the mean: rounding can give a constant column as much.
_KNOT_VALUES = 1e6  # Frequency weights repeat the values up to about so many.


class Observations(Protocol):
    """A column's training values and their frequency weights. Each call may take a pass."""

    def total(self, function: Callable[[Array], Array]) -> Array:
        """Return the weighted sum of a function that maps (rows,) to (any, rows)."""

    def distinct(self) -> Array: ...

    def loaded_for(self, what: str) -> tuple[Array, Array]:
        """Return all the values and their weights."""


def _learn_scale(
    seen: Observations, center: bool | float = True, scale: bool | float = True, ddof: int = 1
) -> Frozen:
    count, total = seen.total(lambda x: np.stack([np.ones_like(x), x]))
    shift = float(total / count if center is True else center)
    if scale is True:
        scale = float(np.sqrt(seen.total(lambda x: (x - shift) ** 2) / (count - ddof)))
        may_be_constant = center is not True or not scale > _ROUNDING_SD * abs(shift)
        if may_be_constant and len(seen.distinct()) == 1:
            raise ValueError("its values are all the same")
    return "frozen scale", {"shift": shift, "scale": float(scale or 1)}


def _learn_center(seen: Observations) -> Frozen:
    return _learn_scale(seen, scale=False)


def _learn_standardize(
    seen: Observations, center: bool = True, rescale: bool = True, ddof: int = 0
) -> Frozen:
    return _learn_scale(seen, center, rescale, ddof)


def _learn_poly(seen: Observations, degree: int = 1, raw: bool = False) -> Frozen:
    """Learn the recurrence bₖ₊₁ pₖ₊₁ = (x − aₖ) pₖ − bₖ pₖ₋₁ of orthonormal polynomials."""
    if require_integer("its degree", degree, 1) > limits.POLYNOMIAL_DEGREE:
        raise ValueError(f"the greatest degree is {limits.POLYNOMIAL_DEGREE}; use s() instead")
    if raw:
        return "frozen powers", {"degree": degree}
    if degree >= len(seen.distinct()):
        raise ValueError(f"degree {degree} needs at least {degree + 1} distinct values")
    shifts: list[float] = []
    norms = [float(np.sqrt(seen.total(np.ones_like)))]
    for _ in range(degree):
        shifts.append(float(seen.total(lambda x: x * _recurrence(x, shifts, norms)[-1] ** 2)))
        norms.append(
            float(seen.total(lambda x: _recurrence(x, shifts, [*norms, 1])[-1] ** 2)) ** 0.5
        )
    return "frozen poly", {"shifts": shifts, "norms": norms}


def _recurrence(x: Array, shifts: Sequence[float], norms: Sequence[float]) -> list[Array]:
    columns = [np.zeros_like(x), np.full_like(x, 1 / norms[0])]
    for k, shift in enumerate(shifts):
        columns.append(((x - shift) * columns[-1] - norms[k] * columns[-2]) / norms[k + 1])
    return columns[1:]


def _learn_bs(seen: Observations, df: int | None = None, **options: Any) -> Frozen:
    limits.check_columns(df or 0, "bs()", "Lower df.")
    if options.get("degree", 3) > limits.POLYNOMIAL_DEGREE:
        raise ValueError(f"the greatest degree is {limits.POLYNOMIAL_DEGREE}")
    x, counts = seen.loaded_for("bs()")
    limits.check_array(len(x) * (df or 0), "The columns of bs()", "Lower df, or use s().")
    copies = np.ceil(counts / max(1.0, counts.sum() / _KNOT_VALUES)).astype(int)
    state: dict[str, Any] = {}
    basis_spline(np.repeat(x, copies), df=df, **options, _state=state)
    return "frozen bs", {**options, "df": df, "_state": state}


def _bs(x: Array, **options: Any) -> Array:
    return np.column_stack(list(basis_spline(x, **options).values()))


def _one_argument(function: Callable[..., Any]) -> Callable[[Array], Array]:
    """Hide a ufunc's second argument, `out`, through which log(x, y) would overwrite y."""
    return lambda x: function(x)


def _two_arguments(function: Callable[..., Any]) -> Callable[[Array, Array], Array]:
    return lambda x, y: function(x, y)


_UNARY = (
    "abs arccos arcsin arcsinh arctan arctanh ceil cos cosh exp exp2 expm1 floor log10 log1p log2 "
    "sign sin sinh sqrt square tan tanh"
)
_BINARY = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "//": np.floor_divide,
    "%": np.mod,
    "**": np.power,
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
    "&": np.logical_and,
    "|": np.logical_or,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "power": np.power,
}

ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: _one_argument(getattr(np, name)) for name in _UNARY.split()},
    **{name: _two_arguments(function) for name, function in _BINARY.items()},
    "unary -": _one_argument(np.negative),
    "unary ~": _one_argument(np.logical_not),
    "log": lambda x, base=None: np.log(x) if base is None else np.log(x) / np.log(base),
    "exp10": lambda x: 10.0**x,
    "logit": _one_argument(special.logit),
    "expit": _one_argument(special.expit),
    "round": lambda x, decimals=0: np.round(x, int(decimals)),
    "clip": lambda x, lower, upper: np.clip(x, lower, upper),
    "where": lambda condition, yes, no: np.where(condition, yes, no),
    "frozen scale": lambda x, shift, scale: (x - shift) / scale,
    "frozen powers": lambda x, degree: np.column_stack([x**k for k in range(1, degree + 1)]),
    "frozen poly": lambda x, shifts, norms: np.column_stack(_recurrence(x, shifts, norms)[1:]),
    "frozen bs": _bs,
}
"""Functions of each row alone. Those whose names hold a space cannot be typed in a formula."""

LEARNED: dict[str, Callable[..., Frozen]] = {
    "center": _learn_center,
    "scale": _learn_scale,
    "standardize": _learn_standardize,
    "poly": _learn_poly,
    "bs": _learn_bs,
}
"""Transforms that learn from the training values and their frequency weights, once."""

CONTRASTS: dict[str, Callable[..., Any]] = {
    "contr.treatment": ContrastsRegistry.treatment,
    "contr.SAS": ContrastsRegistry.SAS,
    "contr.sum": ContrastsRegistry.sum,
    "contr.helmert": ContrastsRegistry.helmert,
    "contr.diff": ContrastsRegistry.diff,
    "contr.poly": ContrastsRegistry.poly,
    "Treatment": lambda reference: ContrastsRegistry.treatment(base=reference),
}
