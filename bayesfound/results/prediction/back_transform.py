"""Undoing the log or square root of a response, with its noise."""

import math
from typing import NamedTuple

import numpy as np

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError
from bayesfound.families.base import Family, Values
from bayesfound.formula.expressions import Call, Expression, columns_in, constant

_BASES = {"log": math.e, "log1p": math.e, "log2": 2.0, "log10": 10.0}


class BackTransform(NamedTuple):
    """y = `shift` + `scale`·h(`offset` + `rate`·z), where z is the formula's response."""

    text: str  # Of y.
    function: str  # h: "exp", "square" or "identity".
    shift: float
    scale: float
    offset: float
    rate: float

    @classmethod
    def of(cls, response: Expression) -> BackTransform:
        (inner, offset, rate), function, less = _without_affine(response), "identity", 0.0
        match inner:
            case Call(_, name, (argument, *more), keywords) if name in _BASES and not columns_in(
                *more, *keywords.values()
            ):
                given = [constant(each, response.text) for each in (*more, *keywords.values())]
                factor = math.log(given[0] if given else _BASES[name])
                inner, function, less = argument, "exp", float(name == "log1p")
                offset, rate = factor * offset, factor * rate
            case Call(_, "sqrt", (argument,)):
                inner, function = argument, "square"
        inner, shift, scale = _without_affine(inner)
        if isinstance(inner, Call) and len(columns_in(inner)) == 1:
            raise BayesfoundError(
                f"kind='response' undoes a log or a square root, and cannot undo {response.text}. "
                "Transform predict_draws(kind='observation') back yourself."
            )
        return cls(inner.text, function, shift - less * scale, scale, offset, rate)

    def mean(self, family: Family, eta: Array, values: Values, precision: AnyArray) -> Array:
        """Return E y."""
        if self.function == "exp":
            with np.errstate(over="ignore"):
                inner = np.exp(self.offset + family.cumulant(self.rate, eta, values, precision))
        else:
            mean, variance = family.moments(eta, values, precision)
            inner = self.offset + self.rate * mean
            inner = inner**2 + self.rate**2 * variance if self.function == "square" else inner
        return self.shift + self.scale * inner


def is_log(response: Expression) -> bool:
    return isinstance(response, Call) and response.function in _BASES


def _without_affine(expression: Expression) -> tuple[Expression, float, float]:
    """Peel off arithmetic with constants. Returns e, a and b, with e = a + b·`expression`."""
    if not isinstance(expression, Call):
        return expression, 0.0, 1.0
    parts = (*expression.arguments, *expression.keywords.values())
    if len(varying := [each for each in parts if columns_in(each)]) != 1:
        return expression, 0.0, 1.0
    is_first = varying[0] is parts[0]
    match expression.function, [constant(x, expression.text) for x in parts if x is not varying[0]]:
        case "I", []:
            a, b = 0.0, 1.0
        case "unary -", []:
            a, b = 0.0, -1.0
        case "+", [c]:
            a, b = -c, 1.0
        case "-", [c]:
            a, b = c, 1.0 if is_first else -1.0
        case "*", [c]:
            a, b = 0.0, 1 / c
        case "/", [c] if is_first:
            a, b = 0.0, c
        case "frozen scale", [a, b]:
            pass
        case _:
            return expression, 0.0, 1.0
    inner, shift, scale = _without_affine(varying[0])
    return inner, shift + scale * a, scale * b
