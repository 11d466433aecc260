"""`Program`: the mode, NUTS, predictions and the report for a user's own NumPyro program."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS, init_to_median
from numpyro.infer.util import constrain_fn

from bayesfound.base import limits
from bayesfound.base.errors import (
    BayesfoundError,
    chosen_seed,
    listing,
    require_integer,
    require_share,
    warn,
)
from bayesfound.inference.samplers.nuts import Recorded, run_chains, stepping, until_smooth
from bayesfound.programs.bound import Bound
from bayesfound.programs.mode_fit import ProgramMode
from bayesfound.programs.posterior import ProgramPosterior
from bayesfound.programs.starts import initial_states

_STATISTICS = {
    "diverging": "diverging",
    "energy": "energy",
    "accept_prob": "acceptance_rate",
    "num_steps": "n_steps",
}
_STARTING_DRAWS = 3  # The median of so few lets the chains start apart.


class Program:
    """A NumPyro function, with the arguments under which it conditions on the data.

    It runs in float64, whatever JAX's setting is, and leaves that setting alone.
    """

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._bound = bound = Bound(fn, args, kwargs)
        if not (latent := bound.named("latent")):
            raise BayesfoundError(f"{bound.name} has no parameter. Add a numpyro.sample site.")
        if discrete := [name for name in latent if bound.sites[name].is_discrete]:
            raise BayesfoundError(
                f"{listing(discrete)} is discrete and not observed, and NUTS needs continuous "
                "parameters. If it is the response, pass its values; otherwise sum it out, as "
                "MixtureSameFamily does."
            )
        # NumPyro keeps a network's weights in a param with a $, even if it then gives them priors.
        if stuck := [name for name in bound.named("param") if "$" not in name]:
            raise BayesfoundError(
                f"{listing(stuck)} is a numpyro.param, which would stay at its initial value. To "
                "estimate it, make it a numpyro.sample site with a prior. To fix it, pass "
                "numpyro.handlers.substitute(fn, {name: value})."
            )
        if modules := bound.named("param"):
            warn(f"Any weights of {listing(modules)} with no prior stay at their initial values.")
        if not bound.named("observed") and not bound.named("factor"):
            warn(f"{bound.name} observes nothing under these arguments, so this is its prior.")

    @classmethod
    def from_mcmc(cls, mcmc: MCMC, /, *args: Any, **kwargs: Any) -> ProgramPosterior:
        """Return the posterior of a finished run. The arguments default to those of that run."""
        fn = getattr(getattr(mcmc, "sampler", None), "model", None)
        if not isinstance(mcmc, MCMC) or fn is None or mcmc.last_state is None:
            raise BayesfoundError(
                "from_mcmc takes a numpyro.infer.MCMC whose kernel was given a model, after its "
                "run(). Pass MCMC(NUTS(model), ...)."
            )
        if not args and not kwargs:  # NumPyro has no public name for these; ArviZ reads them too.
            args, kwargs = mcmc._args, mcmc._kwargs
        bound, found = cls(fn, *args, **kwargs)._bound, mcmc.get_samples(group_by_chain=True)
        sites = {name: bound.sites[name] for name in bound.named("latent")}
        if wrong := [
            n for n, s in sites.items() if n not in found or found[n].shape[2:] != s.shape
        ]:
            raise BayesfoundError(
                f"The run has no draws that suit {listing(wrong)}. Pass the arguments that it had."
            )
        samples = {name: np.array(found[name], float) for name in sites}
        extra = mcmc.get_extra_fields(group_by_chain=True)
        statistics = {
            ours: np.array(extra[name]) for name, ours in _STATISTICS.items() if name in extra
        }
        statistics.setdefault("diverging", np.zeros(next(iter(samples.values())).shape[:2], bool))
        engine = type(mcmc.sampler).__name__.lower()
        return _checked(ProgramPosterior(bound, samples, statistics, 0, engine))

    def map(self) -> ProgramMode:
        """Return the mode of the sites as written, and warn if a scale has collapsed.

        The scales of smooths and hierarchies are at the mode of their marginal, as for a `Model`.
        """
        mode = ProgramMode(self._bound)
        for remark in mode._remarks:
            warn(remark)
        return mode

    def sample(
        self,
        draws: int = 1000,
        chains: int = 4,
        *,
        seed: int | None = None,
        warmup: int = 1000,
        target_accept: float | None = None,
        progress: bool = True,
        **nuts: Any,
    ) -> ProgramPosterior:
        """Run NUTS with a chain on each core, and warn if the draws cannot be trusted.

        Without `target_accept` it aims for 0.9, and runs again with smaller steps if that diverged.
        Other keywords, such as `max_tree_depth`, `dense_mass` and `init_strategy`, go to NumPyro's
        ``NUTS``.
        """
        draws = require_integer("draws", draws, 1)
        chains = require_integer("chains", chains, 1, limits.CHAINS)
        bound, seed, warmup = self._bound, chosen_seed(seed), require_integer("warmup", warmup, 0)
        size = sum(bound.sites[name].size for name in bound.named("latent"))
        limits.check_array(draws * chains * size, "The draws", "Take fewer.")
        if target_accept is not None:
            target_accept = require_share("target_accept", target_accept)
        keys = jax.random.split(jax.random.key(np.random.default_rng(seed).integers(2**32)), chains)

        def run(rate: float) -> Recorded:
            kernel = _kernel(bound, rate, nuts)
            with bound.running(progress):
                states = initial_states(bound, kernel, keys, warmup)
                advance = stepping(kernel.sample, partial(constrain_fn, bound, (), {}))
                return run_chains(advance, states, draws, warmup)

        samples, statistics = until_smooth(run, nuts.pop("target_accept_prob", target_accept))
        return _checked(ProgramPosterior(bound, samples, statistics, seed, "nuts"))

    def __repr__(self) -> str:
        lines = [f"  {name:<20} {s.role}, shape {s.shape}" for name, s in self._bound.sites.items()]
        return "\n".join([f"Program: {self._bound.name}", *lines])


def _kernel(bound: Bound, rate: float, options: dict[str, Any]) -> NUTS:
    options = {"init_strategy": init_to_median(num_samples=_STARTING_DRAWS), **options}
    try:
        return NUTS(bound, target_accept_prob=rate, **options)
    except TypeError as error:
        raise BayesfoundError(
            f"{error}. sample() takes draws, chains, seed, warmup, target_accept, and the "
            "keywords of NumPyro's NUTS."
        ) from error


def _checked(posterior: ProgramPosterior) -> ProgramPosterior:
    if posterior.problems:
        warn(posterior.verdict)
    return posterior
