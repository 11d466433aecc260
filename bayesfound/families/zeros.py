"""Families with more or fewer zeros than their base has: zero-inflation and hurdles."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array, namespace
from bayesfound.base.records import record
from bayesfound.families.base import Parameter, Tails, Values
from bayesfound.families.density import Density, draw_within
from bayesfound.families.tails import log1mexp
from bayesfound.families.wrapper import WRAPPER_FIELDS, Wrapper
from bayesfound.priors.scalar import half_t, uniform

_TYPICAL_SHARE = 0.3


@dataclass(frozen=True)
class ZeroAltered(Wrapper):
    """A positive response has the base's density, times a factor. The rest of the mass is at 0."""

    prefix: ClassVar[str]

    def changes(self) -> dict[str, Any]:
        base, own = (
            self.base,
            Parameter(self.zero_share, uniform(0.0, 1.0), _TYPICAL_SHARE, link="logit"),
        )
        traits: dict[str, Any] = {
            "name": f"{self.prefix}_{base.name}",
            "parameters": (*base.parameters, own),
        }
        if base.is_continuous:
            traits |= {"has_zeros": True, "support": "0, or " + base.support.partition(".")[0]}
        if (
            base.transform != "identity"
        ):  # A zero has no log, so its scales cannot follow the data's.
            scales = (replace(each, prior=half_t(1.0)) for each in base.parameters)
            traits |= {
                "links": (base.transform,),
                "transform": "identity",
                "parameters": (*scales, own),
            }
        return traits

    @abstractmethod
    def factor(self, share: AnyArray, log_zero: AnyArray) -> AnyArray:
        """Return the log of that factor, given the base's log probability of 0."""

    @abstractmethod
    def log_zeros(self, share: AnyArray, log_zero: AnyArray) -> AnyArray: ...

    @abstractmethod
    def fisher(
        self, share: AnyArray, zero: AnyArray, score: AnyArray, base: AnyArray
    ) -> list[list[AnyArray]]:
        """Return the information in η and the share's logit, given the base's at 0 and in all."""

    def allows(self, observed: Array, precision: Array) -> Array:
        return (observed == 0) | self.base.allows(observed, precision)

    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        whole, share = self.base.distribution(eta, values, precision), values[self.zero_share]
        log_zero = self._log_zero(eta, values, precision)
        log_factor, log_zeros = self.factor(share, log_zero), self.log_zeros(share, log_zero)

        def log_prob(y: AnyArray) -> AnyArray:
            positive = jnp.where(y > 0, y, 0.5 * self.is_continuous)
            return jnp.where(y > 0, log_factor + whole.log_prob(positive), log_zeros)

        def draw(key: Any, shape: tuple[int, ...]) -> AnyArray:
            first, second = jax.random.split(key)
            positive = draw_within(whole, 1.0 * self.is_counted, np.inf, second, shape)
            return jnp.where(jax.random.uniform(first, shape) < jnp.exp(log_zeros), 0, positive)

        def moments() -> tuple[AnyArray, AnyArray]:
            mean = jnp.exp(log_factor) * whole.mean
            return mean, jnp.exp(log_factor) * (whole.variance + whole.mean**2) - mean**2

        return Density((eta, values, precision), log_prob, draw, moments)

    @property
    def has_tails(self) -> bool:
        return self.is_counted and self.base.has_tails

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        above = self.base.log_tails(y, eta, values, precision)[1]
        above += self.factor(values[self.zero_share], self._log_zero(eta, values, precision))
        return log1mexp(above), above

    def cdf(self, y: Array, eta: Array, values: Values, precision: AnyArray) -> Array:
        return np.clip(
            1
            - self._factor(eta, values, precision)
            * (1 - self.base.at_most(y, eta, values, precision)),
            0,
            1,
        )

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        factor, zero = self._factor(eta, values, precision), self._zero(eta, values, precision)
        is_positive = (shares := 1 - (1 - q) / factor) > zero
        found = self.base.quantile(
            np.where(is_positive, shares, 0.5).clip(max=1 - 1e-16), eta, values, precision
        )
        return np.where(is_positive, np.maximum(found, 1.0 * self.is_counted), 0)

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return self.quantile(rng.random(len(eta)), eta, values, precision)

    @property
    def informed(self) -> tuple[int, ...]:
        return (
            (0, 1 + self.modelled.index(self.zero_share))
            if self.zero_share in self.modelled
            else (0,)
        )

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        log_zero, score = jax.jvp(
            lambda at: self._log_zero(at, values, precision), (eta,), (jnp.ones_like(eta),)
        )
        base = self.base.information(eta, values, precision)
        whole, count = (
            jnp.array(self.fisher(values[self.zero_share], jnp.exp(log_zero), score, base)),
            len(self.informed),
        )
        return whole[:count, :count] if count > 1 else whole[0, 0]

    def _log_zero(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        """Return the base's log probability of 0."""
        if self.is_continuous:
            return 0 * eta - 1e3
        return self.base.distribution(eta, values, precision).log_prob(jnp.zeros_like(eta))

    def _zero(self, eta: Array, values: Values, precision: AnyArray) -> Array:
        return (
            np.zeros(1)
            if self.is_continuous
            else self.base.cdf(np.zeros(1), eta, values, precision)
        )

    def _factor(self, eta: Array, values: Values, precision: AnyArray) -> Array:
        with np.errstate(divide="ignore"):
            return np.exp(
                self.factor(values[self.zero_share], np.log(self._zero(eta, values, precision)))
            )


@record("family/zero_inflated", WRAPPER_FIELDS)
@dataclass(frozen=True)
class ZeroInflated(ZeroAltered):
    """An extra zero with probability `zi`, and otherwise the base's response."""

    prefix, zero_share = "zero_inflated", "zi"

    @property
    def is_log_concave(self) -> bool:
        return False

    def factor(self, share: AnyArray, log_zero: AnyArray) -> AnyArray:
        return namespace(share, log_zero).log1p(-share)

    def log_zeros(self, share: AnyArray, log_zero: AnyArray) -> AnyArray:
        return jnp.logaddexp(jnp.log(share), jnp.log1p(-share) + log_zero)

    def fisher(
        self, share: AnyArray, zero: AnyArray, score: AnyArray, base: AnyArray
    ) -> list[list[AnyArray]]:
        rest = 1 - share
        zeros, in_eta, in_share = (
            share + rest * zero,
            rest * zero * score,
            share * rest * (1 - zero),
        )
        mixed = in_eta * (in_share / zeros + share)
        own = in_eta**2 / zeros + rest * jnp.maximum(base - zero * score**2, 0)
        return [[own, mixed], [mixed, in_share * (in_share / zeros + share)]]

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        return self.base.simulate(rng, eta, values, precision) * (
            rng.random(len(eta)) >= values["zi"]
        )


@record("family/hurdle", WRAPPER_FIELDS)
@dataclass(frozen=True)
class Hurdle(ZeroAltered):
    """A zero with probability `hu`, and otherwise the base's response without its zeros."""

    prefix, zero_share = "hurdle", "hu"

    def changes(self) -> dict[str, Any]:
        return super().changes() | {"is_proportional": self.base.is_continuous}

    @property
    def is_log_concave(self) -> bool:
        return self.base.is_log_concave and self.modelled in ((), ("hu",))

    def factor(self, share: AnyArray, log_zero: AnyArray) -> AnyArray:
        return namespace(share, log_zero).log1p(-share) - log1mexp(log_zero)

    def log_zeros(self, share: AnyArray, log_zero: AnyArray) -> AnyArray:
        return jnp.log(share)

    def fisher(
        self, share: AnyArray, zero: AnyArray, score: AnyArray, base: AnyArray
    ) -> list[list[AnyArray]]:
        positive = jnp.maximum(1 - zero, 1e-8)
        own = (1 - share) * jnp.maximum(base - zero * score**2 / positive, 0) / positive
        return [[own, 0 * own], [0 * own, share * (1 - share)]]
