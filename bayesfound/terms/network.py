"""``nn(a, b)``: Σ vₕ·(sigmoid(bₕ + wₕᵀu) − ½) on standardised columns, with weight decay.

J = ‖v‖² + s²(‖b‖² + ‖w‖²), where s is the predictor's unit. The weights are held as v, then s·b,
then s·w column by column.
"""

from dataclasses import dataclass

import numpy as np

from bayesfound.base import limits
from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.errors import BayesfoundError, counted, require_integer
from bayesfound.base.records import record
from bayesfound.formula.expressions import Call
from bayesfound.terms.base import Training, check_lam, label_of, options
from bayesfound.terms.dictionary import InputSpace, Nonlinear

DEFAULT_HIDDEN = 8
_START_OUTPUT, _START_INPUT = 0.1, 2  # The sds of a unit's first weight, and of its argument.


@record("term/nn", "label space lam anchor unit hidden")
@dataclass(frozen=True, eq=False)
class Network(Nonlinear):
    hidden: int

    enlargement = "Raise hidden."

    @property
    def width(self) -> int:
        return len(self.anchor)

    @property
    def description(self) -> str:
        return f"one layer of {counted(self.hidden, 'sigmoid unit')}"

    def values(self, points: AnyArray, weights: AnyArray) -> AnyArray:
        return (self._units(points, weights) * weights[None, : self.hidden]).sum(axis=1)

    def columns(self, points: AnyArray) -> AnyArray:
        units = self._units(points, self.anchor)
        slopes = (0.25 - units**2) * self.anchor[None, : self.hidden] / self.unit
        by_input = points[:, :, None] * slopes[:, None, :]
        return np.hstack([units, slopes, by_input.reshape(len(points), -1)])

    def start(self, rng: np.random.Generator) -> Array:
        """Spread the units' steep parts over the data, and let each add almost nothing yet."""
        count = len(self.space.centre)
        sizes = np.repeat(
            [_START_OUTPUT, _START_INPUT, *[_START_INPUT / count**0.5] * count], self.hidden
        )
        return self.unit * sizes * rng.standard_normal(self.width)

    def _units(self, points: AnyArray, weights: AnyArray) -> AnyArray:
        xp = namespace(points, weights)
        inner = weights[self.hidden :].reshape(1 + points.shape[1], -1) / (2 * self.unit)
        return (
            xp.tanh(inner[:1] + points @ inner[1:]).reshape(-1, self.hidden, *weights.shape[1:]) / 2
        )


def learn_network(call: Call, training: Training) -> Network:
    given = options(call, {"hidden": DEFAULT_HIDDEN, "lam": None})
    hidden = require_integer(f"In {call.text}, hidden", given["hidden"], 1)
    space, lam = InputSpace.learn(call, training), check_lam(call, given["lam"])
    if lam in (0, np.inf):
        raise BayesfoundError(
            f"In {call.text}, lam must be positive and finite: without weight decay a network has "
            "no mode. Leave it out to have it learned."
        )
    count = hidden * (2 + len(space.centre))
    limits.check_columns(count, call.text, "Use fewer hidden units or columns.")
    anchor = np.random.default_rng(0).standard_normal(count)
    return Network(label_of(call), space, lam, anchor, 1.0, hidden)
