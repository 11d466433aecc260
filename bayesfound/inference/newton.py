"""Newton's method: the one loop that every search for a mode runs.

Its callers differ in how they get a step: from the hyperparameters' Hessian, the coefficients'
penalised one, a lasso's subproblem, or a network's damped tangent.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, Protocol

import numpy as np

from bayesfound.base.arrays import Array

_ROUNDING = 1e-13  # It must not stop the last steps, which the gradient still guides.
_HALVINGS = 0.5 ** np.arange(40)
_SUFFICIENT = 0.01  # Armijo's share of the expected gain.

type Trials = Iterable[tuple[Array, float]]
"""Points to try in turn, each with the least value that is accepted there."""


class Height(Protocol):
    @property
    def value(self) -> float: ...


class Evaluated[Found](NamedTuple):
    """A log density at a point, with whatever else its evaluation found."""

    point: Array
    value: float
    found: Found


class Progress(NamedTuple):
    """What the last step gained, and how many trials it rejected."""

    rise: float = np.inf
    rejected: int = 0


def newton[State: Height](
    start: State,
    evaluate: Callable[[Array], State],
    trials: Callable[[State, Progress], Trials | None],
    iterations: int,
) -> tuple[State, Literal["converged", "stalled", "exhausted"]]:
    """Take the first good one of each state's `trials`, until they are None."""
    current, last = start, Progress()
    for _ in range(iterations):
        if (offered := trials(current, last)) is None:
            return current, "converged"
        for rejected, (point, least) in enumerate(offered):
            if (trial := evaluate(point)).value >= least:
                current, last = trial, Progress(float(trial.value) - float(current.value), rejected)
                break
        else:
            return current, "stalled"
    return current, "exhausted"


def backtracking(
    point: Array, step: Array, value: float, gain: float = 0.0, shares: Array = _HALVINGS
) -> Trials:
    """Try ever smaller shares of a step. `gain` is the gradient's product with it."""
    least = value - _ROUNDING * abs(value)
    return ((point + share * step, least + _SUFFICIENT * share * gain) for share in shares)
