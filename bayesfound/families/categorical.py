"""One of several classes. Each class after the first has a predictor: its log odds to the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.families.base import FAMILY_FIELDS, Family, Means, Values


class _Classes(dist.CategoricalLogits):
    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        # Takes the classes' numbers as floats, which is how responses are held.
        chosen = jax.nn.one_hot(
            jnp.broadcast_to(value, self.batch_shape).astype(int), self.logits.shape[-1]
        )
        return (chosen * self.logits).sum(axis=-1) - jax.nn.logsumexp(self.logits, axis=-1)


def with_baseline(eta: AnyArray) -> AnyArray:
    """Put the first class's log odds, 0, before the others'."""
    return namespace(eta).concatenate([0 * eta[:1], eta])


@record("family/categorical", FAMILY_FIELDS)
@dataclass(frozen=True)
class Categorical(Family):
    name = "categorical"
    links = ("logit",)
    is_mean_linked = True
    response = "class"

    def inverse_link(self, eta: AnyArray) -> AnyArray:
        """Return every class's probability, along the first axis."""
        logits = with_baseline(eta)
        odds = namespace(eta).exp(logits - logits.max(axis=0, keepdims=True))
        return odds / odds.sum(axis=0, keepdims=True)

    def centres(self, means: Means) -> Sequence[float]:
        return list(np.log(means.classes[1:] / means.classes[0]) - means.offset)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> dist.Distribution:
        return _Classes(jnp.moveaxis(with_baseline(eta), 0, -1), validate_args=False)

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        return (self.inverse_link(eta) * np.less_equal.outer(np.arange(len(eta) + 1), y)).sum(
            axis=0
        )

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return (self.inverse_link(eta).cumsum(axis=0)[:-1] < rng.random(eta.shape[1])).sum(axis=0)

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        shares = self.inverse_link(eta)[1:]
        return jnp.diag(shares) - jnp.outer(shares, shares)
