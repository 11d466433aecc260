"""One of two outcomes, where the event has probability μ."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import numpyro.distributions as dist

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Values
from bayesfound.families.links import PROBABILITY_LINKS, log_odds


@record("family/bernoulli", FAMILY_FIELDS)
@dataclass(frozen=True)
class Bernoulli(Family):
    name = "bernoulli"
    ends = 0, 1
    links: ClassVar[tuple[str, ...]] = PROBABILITY_LINKS
    is_mean_linked = True
    response = "event"
    support = (
        "0 and 1, or two labels. For two other numbers give event=; for more classes use "
        "family='categorical'; for counts of successes use family='binomial' with trials="
    )

    def allows(self, observed: Array, precision: Array) -> Array:
        return (observed == 0) | (observed == 1)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        return dist.BernoulliLogits(log_odds(self.link, eta), validate_args=False)

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return np.where(y > 0, 1, 1 - self.inverse_link(eta))

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return rng.random(len(eta)) < self.inverse_link(eta)
