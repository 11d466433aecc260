"""Link functions: η = link(μ). Inverses work in NumPy and in JAX."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import jax.scipy.special as jax_special
import numpy as np
from scipy import special

from bayesfound.base.arrays import AnyArray, namespace

Function = Callable[[AnyArray], AnyArray]


@dataclass(frozen=True)
class Link:
    forward: Function
    inverse: Function
    slope: Function  # |dμ/dη| as a function of η, in NumPy.
    log_odds: Function | None = None  # Of μ, from η without rounding μ to 0 or 1, in JAX.
    is_unitless: bool = True  # Whether a change of 1 in η means the same in any units.


def special_function(name: str) -> Function:
    return lambda x: getattr(jax_special if isinstance(x, jax.Array) else special, name)(x)


def _exp(eta: AnyArray) -> AnyArray:
    with np.errstate(over="ignore"):
        return namespace(eta).exp(eta)


def _reciprocal(eta: AnyArray) -> AnyArray:
    return 1 / namespace(eta).where(eta > 0, eta, np.nan)


def _probit_odds(eta: AnyArray) -> AnyArray:
    return jax_special.log_ndtr(eta) - jax_special.log_ndtr(-eta)


def _cloglog_odds(eta: AnyArray) -> AnyArray:
    inside = jnp.clip(eta, -30, 30)
    hazard = jnp.exp(inside)
    return hazard + jnp.log(-jnp.expm1(-hazard)) + (eta - inside)


LINKS = {
    "identity": Link(lambda mu: mu, lambda eta: eta, np.ones_like, is_unitless=False),
    "margin": Link(lambda mu: mu, lambda eta: eta, np.ones_like),
    "log": Link(np.log, _exp, _exp),
    "inverse": Link(np.reciprocal, _reciprocal, lambda eta: eta**-2, is_unitless=False),
    "logit": Link(
        special.logit,
        special_function("expit"),
        lambda eta: special.expit(eta) * special.expit(-eta),
        lambda eta: eta,
    ),
    "atanh": Link(np.arctanh, lambda eta: namespace(eta).tanh(eta), lambda eta: np.cosh(eta) ** -2),
    "logit above 1": Link(
        lambda mu: special.logit(mu - 1),
        lambda eta: 1 + special_function("expit")(eta),
        lambda eta: special.expit(eta) * special.expit(-eta),
    ),
    "probit": Link(
        special.ndtri,
        special_function("ndtr"),
        lambda eta: np.exp(-(eta**2) / 2) / np.sqrt(2 * np.pi),
        _probit_odds,
    ),
    "cloglog": Link(
        lambda mu: np.log(-np.log1p(-mu)),
        lambda eta: -namespace(eta).expm1(-_exp(eta)),
        lambda eta: np.exp(eta - _exp(eta)),
        _cloglog_odds,
    ),
}
PROBABILITY_LINKS = ("logit", "probit", "cloglog")


def log_odds(link: str, eta: AnyArray) -> AnyArray:
    function = LINKS[link].log_odds
    assert function is not None
    # Derivatives of NumPyro's logit densities are wrong at exactly 0.
    return function(eta) + 1e-30
