"""What is known of each site of a user's program, from one abstract run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.primitives import Messenger

from bayesfound.base.arrays import AnyArray
from bayesfound.base.errors import BayesfoundError
from bayesfound.priors.choices import describe_distribution

NOTE = "bayesfound"
"""A key of a site's `infer`. A mode's intervals take a "held" site as known, and a summary leaves
an "internal" or "idle" one out. The latter's chains are not judged either."""

TEXT = "bayesfound_text"
"""Another key: the words for a prior that would read badly."""
CURVE = "bayesfound_curve"
"""Another key, for a smooth's sites: a map from its coefficients to `effect`'s `Estimand`."""
MEDIAN = "bayesfound_median"
"""Another key: the prior's median, where a search for the mode starts."""

SEEN, UNSEEN = "_observed", "_unobserved"
"""Under `obs_mask`, NumPyro splits a site into two with these endings."""


@dataclass(frozen=True)
class Site:
    """`role` is latent, observed, missing, deterministic, factor, param or constant.

    A missing site holds the gaps of an `obs_mask` if nothing depends on them, and a constant is a
    param that the user has given a value. `terms` shapes the site's density.
    """

    role: str
    shape: tuple[int, ...]
    terms: tuple[int, ...] = ()
    is_positive: bool = False
    is_real: bool = False
    is_discrete: bool = False
    is_masked: bool = False
    distribution: str = ""
    note: str = ""
    curve: Callable[..., Any] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class WholeData(Messenger):
    """Give a subsampled plate all of its rows, which is the model that its batches stand for."""

    def __init__(self) -> None:
        super().__init__()
        self.widened: list[str] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate" and msg["args"][1] not in (None, size := msg["args"][0]):
            msg.update(args=(size, None), value=jnp.arange(size))
            self.widened.append(msg["name"])
        elif msg["type"] == "param":
            msg["is_constant"] = msg["value"] is not None


def describe(site: dict[str, Any]) -> Site | None:
    if site["type"] in ("deterministic", "param"):
        role = "constant" if site.get("is_constant") else site["type"]
        return Site(role, tuple(getattr(site["value"], "shape", ())))
    if site["type"] != "sample":
        return None
    *wrappers, base = layers(site["fn"])
    if isinstance(base, dist.Unit):
        return Site("factor", site["fn"].batch_shape)
    if site["is_observed"]:
        _require_own_terms(site)
    # Under obs_mask, NumPyro keeps an idle entry, with no prior, for each value that was observed.
    note = "idle" if site["name"].endswith(UNSEEN) else site["infer"].get(NOTE, "")
    support = site["fn"].support
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return Site(
        "observed" if site["is_observed"] else "latent",
        jnp.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape()),
        jnp.shape(log_density(site)),
        isinstance(support, dist.constraints.greater_than),
        isinstance(support, type(dist.constraints.real)),
        bool(support.is_discrete),
        any(isinstance(each, dist.MaskedDistribution) for each in wrappers),
        site["infer"].get(TEXT) or describe_distribution(base),
        note,
        site["infer"].get(CURVE),
    )


def _require_own_terms(site: dict[str, Any]) -> None:
    """Refuse observations that broadcasting would count more than once.

    A single number is exempt: ``obs=0`` is how a constraint on every entry is written.
    """
    given, expected = jnp.shape(site["value"]), site["fn"].shape()
    weights = np.shape(site["scale"])
    try:
        counted = jnp.broadcast_shapes(given, expected, weights + (1,) * site["fn"].event_dim)
    except ValueError:
        outcome = "which do not match"
    else:
        if not given or math.prod(counted) == math.prod(given):
            return
        outcome = f"so they would broadcast to {counted} and each be counted many times"
    scaled = f" and its scale {weights}" if weights else ""
    raise BayesfoundError(
        f"The observations of {site['name']!r} have shape {given} and its distribution has shape "
        f"{expected}{scaled}, {outcome}. Give them one shape, as by .ravel() or [:, None], and "
        "check the sizes of any plate and mask."
    )


def layers(distribution: dist.Distribution) -> list[dist.Distribution]:
    """Return the distribution and each that it wraps, ending with the one that the user wrote."""
    wrappers = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution
    found = [distribution]
    while isinstance(found[-1], wrappers):
        found.append(found[-1].base_dist)
    return found


def can_draw(site: dict[str, Any]) -> bool:
    """Whether a site's distribution has a sampler, as one's own class may not."""
    try:
        site["fn"].sample(jax.random.key(0))
    except NotImplementedError:
        return False
    return True


def log_density(site: dict[str, Any]) -> AnyArray:
    values = site["fn"].log_prob(site["value"])
    return values if site["scale"] is None else site["scale"] * values
