"""The contract that every family meets. Its NumPyro distribution gives all but its name."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.families.evaluation import on_arrays
from bayesfound.families.links import LINKS
from bayesfound.families.quantile_search import count_quantile
from bayesfound.priors.hyperparameters import Supports
from bayesfound.priors.scalar import POSITIVE, Prior, Support

Values = Mapping[str, AnyArray]
Tails = tuple[AnyArray, AnyArray]
FAMILY_FIELDS = "link modelled locations"  # Of every family's record.


class Corners(NamedTuple):
    """Each row's −log density, up to a constant: max(lower·r, upper·r) with r = target − η."""

    targets: Array
    lower: Array
    upper: Array


class Means(NamedTuple):
    """Weighted means over the training rows, whose weights add up to `total`."""

    total: float
    response: float
    magnitude: float  # Of the response.
    offset: float
    log_exposure: float  # The log of the mean of exp(offset).
    classes: Array  # Each one's share, if the response has classes.


@dataclass(frozen=True)
class Parameter:
    """A positive parameter of a family or, with another `link`, one within its prior's bounds.

    Without a `prior` it is a scale in the response's units. One with a `limit` has a likelihood
    that levels off as it grows. It keeps its proper prior when the rest are flat, except in
    `map()`, which searches up to the limit. The prior of one that `is_penalised` is always kept.
    """

    name: str
    prior: Prior | None = None
    typical: float = 1.0
    limit: float = np.inf
    link: str = "log"  # Of its own formula, if it has one.
    is_penalised: bool = False

    @property
    def support(self) -> Support:
        return POSITIVE if self.link == "log" or not self.prior else self.prior.bounds


@dataclass(frozen=True)
class Family(ABC):
    """How a response depends on its linear predictors.

    The first predictors give the location, and one more follows for each of `modelled`, under
    its own link. `precision` is a row's variance weight, or its number of trials. Instances are
    hashable, because compiled kernels take them as static arguments.
    """

    link: str = field(default="", kw_only=True)
    modelled: tuple[str, ...] = field(default=(), kw_only=True)
    locations: int = field(default=1, kw_only=True)

    name: ClassVar[str]
    links: ClassVar[tuple[str, ...]]  # The default first.
    parameters: ClassVar[tuple[Parameter, ...]] = ()
    support: ClassVar[str] = "numbers"  # With a remedy, for the error about other values.
    response: ClassVar[Literal["number", "count", "successes", "event", "class"]] = "number"
    # The φ that `lam` is relative to is the first parameter to this power.
    dispersion: ClassVar[float] = 0
    # Whether a prediction of the mean is just the inverse link of η, which saves work.
    is_mean_linked: ClassVar[bool] = False
    # Under an identity link, η is the location of this link of the response.
    transform: ClassVar[str] = "identity"
    # Whether the distribution function is cheap enough to solve for a mixture's quantiles.
    has_quick_cdf: ClassVar[bool] = False
    # Whether the log density is piecewise linear in η, as `corners` describes.
    has_corner: ClassVar[bool] = False
    # Whether the density integrates to 1, so that it gives probabilities.
    is_normalised: ClassVar[bool] = True
    # Whether the density is meant as the noise's, rather than as a way to a quantile.
    is_believed: ClassVar[bool] = True
    # The least and the greatest response, and whether a continuous one is 0 with some probability.
    ends: ClassVar[tuple[float, float]] = (-np.inf, np.inf)
    has_zeros: ClassVar[bool] = False
    # Whether a variance weight rescales a continuous response's noise, or else powers its density.
    has_scale: ClassVar[bool] = True
    # Whether the mean is the inverse link of η, times or plus what does not depend on η.
    is_proportional: ClassVar[bool] = True
    # Whether `information` is Fisher's. If not, the engines use each row's own curvature.
    has_information: ClassVar[bool] = True
    # Whether the parameters' errors are independent of η's, so that intervals can hold them fixed.
    is_orthogonal: ClassVar[bool] = True
    # Whether the intercept and the parameters only make up a baseline, which summaries leave out.
    has_baseline: ClassVar[bool] = False
    # The parameter that adds zeros, or takes them away, if there is one.
    zero_share: ClassVar[str] = ""
    # The names of the rows' own numbers, such as bounds, that it finds among its `values`.
    inputs: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "link", self.link or self.links[0])
        if self.link not in self.links:
            raise BayesfoundError(
                f"link={self.link!r} is not available for the {self.name} family. "
                f"Use {listing(self.links)}."
            )

    @abstractmethod
    def distribution(self, eta: AnyArray, values: Values, precision: AnyArray) -> Distribution:
        """Return the response's distribution. It must not validate: NaN in gives NaN out."""

    def simulate(
        self, rng: np.random.Generator, eta: Array, values: Values, precision: AnyArray
    ) -> Array:
        """Draw from `distribution`. NumPy's samplers are many times faster, if it has this one."""
        return on_arrays(_sample, self, eta, values, precision, rng.integers(2**31, size=len(eta)))

    def cdf(self, y: Array, eta: Array, values: Values, precision: Array) -> Array:
        """Return the probability of a response of at most y, if NumPyro has it at a fair speed."""
        return on_arrays(_cdf, self, eta, values, precision, y)

    def log_tails(self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray) -> Tails:
        """Return log P(Y ≤ y) and log P(Y > y) in JAX, with three derivatives, for censoring."""
        raise NotImplementedError

    @property
    def has_tails(self) -> bool:
        return type(self).log_tails is not Family.log_tails

    def survival(self, time: float, eta: Array, values: Values, precision: AnyArray) -> Array:
        """Return P(y > time), for any time."""
        return 1 - self.at_most(np.asarray(time), eta, values, precision)

    def at_most(self, y: Array, eta: Array, values: Values, precision: AnyArray) -> Array:
        """Return `cdf` at any numbers, even those that are no possible response."""
        y = y if self.is_continuous else np.floor(y)
        is_below, is_above = self.is_below(y), y >= self.ends[1]
        inside = np.where(is_below | is_above, 0.5 * self.is_continuous, y)
        return np.where(
            is_below, 0.0, np.where(is_above, 1.0, self.cdf(inside, eta, values, precision))
        )

    def is_below(self, y: AnyArray) -> AnyArray:
        """Mark the numbers that every response exceeds."""
        has_least = self.has_zeros or (not self.is_continuous and self.ends[0] > -np.inf)
        return y < self.ends[0] if has_least else y <= self.ends[0]

    def quantile(self, q: AnyArray, eta: Array, values: Values, precision: AnyArray) -> Array:
        """Return the least response at which `cdf` reaches q."""
        if self.is_continuous:
            return on_arrays(_icdf, self, eta, values, precision, q)
        return count_quantile(self, q, eta, values, precision)

    def cumulant(self, t: float, eta: Array, values: Values, precision: AnyArray) -> Array:
        """Return log E exp(t·y), if that is finite whatever the parameters are."""
        raise BayesfoundError(
            f"Under {self.name} noise, a response whose log is modelled need not have a mean. "
            "For its median, take exp of kind='quantile' with q=0.5."
        )

    def moments(self, eta: Array, values: Values, precision: AnyArray) -> Array:
        """Return the mean and the variance of `distribution`, along a new first axis."""
        return on_arrays(_moments, self, eta, values, precision, 0.0)

    def mean(self, eta: Array, values: Values, precision: AnyArray = 1.0) -> Array:
        """Return what a prediction of the mean gives."""
        if self.is_mean_linked:
            return self.inverse_link(eta)
        return self.moments(eta, values, precision)[0]

    def ranks(self, observed: Array, eta: Array, values: Values, precision: Array) -> Array:
        """Return the chances of a smaller response and of one no larger, shape (2, rows).

        They are averaged over the draws, which are the last axis of the other arguments.
        """
        y = observed[:, None]
        upper = lower = self.cdf(y, eta, values, precision)
        if self.response != "number":
            lower = (y > 0) * self.cdf(np.maximum(y - 1, 0), eta, values, precision)
        elif self.has_zeros:
            lower = (y > 0) * upper
        elif not self.is_believed:  # Only the side of η that it lies on is claimed.
            level = self.cdf(eta, eta, values, precision)
            lower, upper = np.where(y > eta, level, 0), np.where(y < eta, level, 1)
        return np.array([lower.mean(axis=1), upper.mean(axis=1)])

    @property
    def title(self) -> str:
        return self.name

    @property
    def sandwich_level(self) -> float | None:
        """The quantile that η stands for, if draws need the sandwich adjustment to cover it."""
        return None

    @property
    def free(self) -> tuple[Parameter, ...]:
        """The parameters that are the same in every row."""
        return tuple(each for each in self.parameters if each.name not in self.modelled)

    @property
    def supports(self) -> Supports:
        """Those of the `free` parameters."""
        return Supports.of([each.support for each in self.free])

    def unconstrained(self, hyperparameters: Array) -> Array:
        """Return the `free` parameters' coordinates, given all the hyperparameters."""
        return self.supports.unconstrained(hyperparameters[: len(self.free)])

    def link_of(self, parameter: str) -> str:
        return next(each.link for each in self.parameters if each.name == parameter)

    @property
    def is_additive(self) -> bool:
        """Whether η is in the units of the response, or of its `transform`."""
        return self.link == "identity"

    @property
    def is_continuous(self) -> bool:
        return self.response == "number"

    @property
    def is_by_class(self) -> bool:
        """Whether each class but the first has a predictor of its own."""
        return self.response == "class" and not self.has_baseline

    @property
    def has_noise(self) -> bool:
        """Whether its first parameter is the scale of all the noise about an additive η."""
        return self.is_additive and bool(self.free) and not (self.free[0].prior or self.inputs)

    @property
    def informed(self) -> tuple[int, ...]:
        """The predictors that `information` is of."""
        return tuple(range(self.locations))

    @property
    def always_modelled(self) -> tuple[str, ...]:
        """The parameters that get the formula ``~ 1`` if they have none, for lack of a scale."""
        return ()

    def declared_classes(self) -> Sequence[object] | None:
        """Return the classes in order, if the user has listed them."""
        return None

    def with_classes(self, labels: Sequence[str], shares: Array) -> Family:
        return replace(self, locations=len(labels) - 1)

    def constants(self, observed: Array, is_exact: Array) -> dict[str, float]:
        """Return those of its `inputs` that it learns from some training rows, as knots are."""
        return {}

    @property
    def threshold_names(self) -> list[str]:
        """What a summary shows in place of a baseline."""
        return []

    def thresholds(self, intercept: AnyArray, free: AnyArray) -> AnyArray:
        """Return those values on a new last axis, given the `free` parameters on the first."""
        return np.zeros((*np.shape(intercept), 0))

    def linked(self, observed: Array, precision: Array) -> Array:
        """Return roughly the η that each response suggests, for a search to start from."""
        if LINKS[self.scale_name].log_odds and not self.is_continuous:
            observed = (observed + 0.5) / (precision + 1)
        elif self.scale_name == "log" or self.has_zeros:
            observed = np.maximum(observed, observed[observed > 0].min(initial=1) / 2)
        return LINKS[self.scale_name].forward(observed)

    @property
    def is_counted(self) -> bool:
        return self.response in ("count", "successes")

    @property
    def scale_name(self) -> str:
        """The scale that η is on."""
        return self.transform if self.is_additive else self.link

    @property
    def noise_power(self) -> float:
        """`dispersion`, unless that parameter has a formula."""
        return self.dispersion if self.free[:1] == self.parameters[:1] else 0

    @property
    def is_quadratic(self) -> bool:
        """Whether the log likelihood is −n log σ − RSS/2σ², for the `transform` of y."""
        return False

    @property
    def is_log_concave(self) -> bool:
        """Whether the log likelihood is concave in the predictors, and so has one mode."""
        return not self.modelled

    def corners(self, observed: Array, precision: Array, parameters: Array) -> Corners:
        raise NotImplementedError

    def smoothed(self) -> Family:
        """Return a family like this one whose log density has three derivatives."""
        return self

    def require_probabilities(self, what: str) -> None:
        if not self.is_normalised:
            raise BayesfoundError(
                f"The {self.name} family is a loss and not a distribution, so it has no {what}. "
                "Use decide() and risk(), or family='bernoulli'."
            )

    def allows(self, observed: Array, precision: Array) -> Array:
        return np.ones(len(observed), bool)

    def inverse_link(self, eta: AnyArray) -> AnyArray:
        return LINKS[self.link].inverse(eta)

    def centres(self, means: Means) -> Sequence[float]:
        """Return link(mean response), net of offsets, for each location predictor."""
        mean, total = means.response, means.total
        if LINKS[self.link].log_odds and not 0 < mean < 1:
            mean = (mean * total + 0.5) / (total + 1)
        if self.link == "log":
            return [
                np.log(mean if mean > 0 else means.magnitude or 0.5 / total) - means.log_exposure
            ]
        return [LINKS[self.link].forward(mean) - means.offset]

    def information(self, eta: AnyArray, values: Values, precision: AnyArray) -> AnyArray:
        """Return one row's positive working weight: the curvature in η where y is at its mean.

        In an exponential family that is the Fisher information.
        """
        mean, one = self.distribution(eta, values, precision).mean, jnp.ones_like(eta)

        def density(at: AnyArray) -> AnyArray:
            return self.distribution(at, values, precision).log_prob(mean)

        curvature = jax.jvp(lambda at: jax.jvp(density, (at,), (one,))[1], (eta,), (one,))[1]
        return jnp.maximum(-curvature, 0)

    def robustness_weight(
        self, y: AnyArray, eta: AnyArray, values: Values, precision: AnyArray
    ) -> AnyArray:
        """Return what a row's `information` is multiplied by, given its response. Its mean is 1."""
        return 1.0

    def rough_noise(self, centre: float) -> float:
        """Guess the sd of one observation on the link's scale. It only helps NUTS along."""
        return float(np.exp(-centre / 2)) if self.response == "count" else 1.0

    def unpack(
        self, predictors: AnyArray, free: AnyArray, given: Values | None = None
    ) -> tuple[AnyArray, Values]:
        """Split predictors (K, ...) into the location's, and parameters and `inputs` by name."""
        values = {each.name: free[i] for i, each in enumerate(self.free)} | dict(given or {})
        for k, name in enumerate(self.modelled, self.locations):
            values[name] = LINKS[self.link_of(name)].inverse(predictors[k])
        return predictors[: self.locations] if self.is_by_class else predictors[0], values

    def at(
        self, predictors: AnyArray, free: AnyArray, precision: AnyArray, given: Values | None = None
    ) -> Distribution:
        return self.distribution(*self.unpack(predictors, free, given), precision)


def are_counts(values: Array) -> Array:
    return (values >= 0) & (values == np.round(values))


def _sample(distribution: Distribution, seed: AnyArray) -> AnyArray:
    return distribution.sample(jax.random.key(seed.astype(int)))


def _cdf(distribution: Distribution, y: AnyArray) -> AnyArray:
    return distribution.cdf(y)


def _icdf(distribution: Distribution, q: AnyArray) -> AnyArray:
    return distribution.icdf(q)


def _moments(distribution: Distribution, _: AnyArray) -> AnyArray:
    try:
        return jnp.stack(jnp.broadcast_arrays(distribution.mean, distribution.variance))
    except NotImplementedError:
        return jnp.full(2, np.nan)
