"""NumPyro's own samplers on the program: NUTS, and plain draws from the prior."""

import time
from collections.abc import Callable
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer.hmc import hmc
from numpyro.infer.util import constrain_fn, potential_energy, unconstrain_fn

from bayesfound.base.arrays import Array
from bayesfound.base.interrupts import interruptible
from bayesfound.base.runtime import compiled, in_parallel, progress_bar, signature, to_device
from bayesfound.inference.samplers.draws import Draws
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.program import Conditioned
from bayesfound.model.sites import Sites, site_values

_STEPS_PER_CALL = 25  # Between updates of the progress bar.
# A compiled call cannot be stopped, and would run on after Ctrl-C, so each takes about this long.
_PIECE_SECONDS = 0.25
_KEPT_SAMPLERS = 4  # Compiled ones, each for a shape of model and its settings.
_RATES = (0.9, 0.99, 0.999)  # Target acceptance rates, tried in turn.
_FEW_DIVERGENCES = 0.002  # A share of the transitions that the last rate may still remove.
_MOST_DENSE = 100  # Coefficients in a dense block of the mass matrix.

Recorded = tuple[Any, dict[str, Array]]
"""The values and the statistics of a run, by (chain, draw)."""


def until_smooth(run: Callable[[float], Recorded], given: float | None) -> Recorded:
    """Run at the given acceptance rate, or at ever higher ones while that may end divergences."""
    for rate in [given] if given else _RATES:
        values, statistics = run(rate)
        share = statistics["diverging"].mean()
        if not share or (rate > _RATES[0] and share > _FEW_DIVERGENCES):
            break
    return values, statistics


def run_nuts(
    model: LatentModel,
    start: tuple[Array, Array, Array],
    draws: int,
    warmup: int,
    target_accept: float | None,
    rng: np.random.Generator,
) -> Draws:
    """Run one chain from each row of `start`: latent vectors, hyperparameters and local scales."""
    program, sites = to_device(Conditioned.of(model)), site_values(model, *start)
    # Coefficients in the data's units can be almost perfectly correlated.
    is_dense = model.latent.with_prior("given") and len(model.latent.unpenalised) <= _MOST_DENSE
    dense = tuple(site.name for site in program.sites.unpenalised.values()) if is_dense else ()
    positions = [
        {name: sites[name][chain] for name in program.sites.sampled}
        for chain in range(len(start[0]))
    ]

    def run(rate: float) -> Recorded:
        begin, advance = _sampler(signature(program), warmup, rate, dense)
        states = [begin(jax.random.key(rng.integers(2**32)), each, program) for each in positions]
        return run_chains(lambda state: advance(state, program), states, draws, warmup)

    (latent, hyperparameters, local), statistics = until_smooth(run, target_accept)
    return Draws("nuts", latent, hyperparameters, local, statistics)


@lru_cache(_KEPT_SAMPLERS)
def _sampler(
    _: object, warmup: int, target_accept: float, dense: tuple[str, ...]
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the functions that start and advance a chain, for programs of one signature."""
    initial, sample = hmc(potential_fn_gen=lambda own: partial(potential_energy, own, (), {}))

    def begin(key: Any, values: dict[str, Any], program: Conditioned) -> Any:
        return initial(
            unconstrain_fn(program.sites, (), {}, values),
            warmup,
            dense_mass=[dense] if dense else False,
            target_accept_prob=target_accept,
            trajectory_length=None,
            model_args=(program,),
            rng_key=key,
        )

    def values(position: dict[str, Any], program: Conditioned) -> Any:
        return handlers.substitute(program.sites, constrain_fn(program.sites, (), {}, position))()

    return jax.jit(begin), stepping(sample, values)


def stepping(sample: Callable[..., Any], values: Callable[..., Any]) -> Callable[..., Any]:
    """Compile some steps of a NumPyro kernel, which record `values` of each position."""

    def step(arguments: tuple[Any, ...], steps: Any, budget: Any, carry: Any, _: None) -> Any:
        state, done, gradients = carry
        is_due = (done < steps) & (gradients < budget)
        state = jax.lax.cond(is_due, lambda: sample(state, arguments, {}), lambda: state)
        return (state, done + is_due, gradients + is_due * state.num_steps), (
            values(state.z, *arguments),
            {
                "lp": -state.potential_energy,
                "acceptance_rate": state.accept_prob,
                "diverging": state.diverging,
                "energy": state.energy,
                "n_steps": state.num_steps,
                "step_size": state.adapt_state.step_size,
            },
        )

    @jax.jit
    def piece(state: Any, steps: Any, budget: Any, arguments: tuple[Any, ...]) -> Any:
        start = state, 0, 0
        return jax.lax.scan(partial(step, arguments, steps, budget), start, length=_STEPS_PER_CALL)

    budget = 1  # The gradients that a piece has time for. The draws do not depend on it.

    def advance(state: Any, *arguments: Any) -> tuple[Any, Any]:
        nonlocal budget
        records, left = [], _STEPS_PER_CALL
        while left:
            began = time.perf_counter()
            (state, *counts), record = piece(state, left, budget, arguments)
            (steps, gradients), record = jax.device_get((counts, record))
            budget = 1 + int(gradients * _PIECE_SECONDS / (time.perf_counter() - began))
            if steps == _STEPS_PER_CALL:
                return state, record
            records.append(jax.tree.map(itemgetter(slice(steps)), record))
            left -= int(steps)
        return state, jax.tree.map(lambda *x: np.concatenate(x), *records)

    return advance


@interruptible
def run_chains(
    advance: Callable[[Any], Any], states: list[Any], draws: int, warmup: int
) -> Recorded:
    """Return the values and statistics that `advance` records, by (chain, draw)."""
    rounds = []
    calls = -(-(warmup + draws) // _STEPS_PER_CALL)
    with progress_bar(calls, "NUTS") as bar:
        for call in range(calls):
            results = list(in_parallel(advance, states, None))
            states = [state for state, _ in results]
            if call >= warmup // _STEPS_PER_CALL:
                rounds.append(jax.tree.map(lambda *x: np.stack(x), *(own for _, own in results)))
            bar.update()
    skipped = warmup % _STEPS_PER_CALL
    return jax.tree.map(lambda *x: np.concatenate(x, axis=1)[:, skipped : skipped + draws], *rounds)


def run_prior(model: LatentModel, draws: int, chains: int, rng: np.random.Generator) -> Draws:
    keys = jax.random.split(jax.random.key(rng.integers(2**32)), (chains, draws))
    latent, hyperparameters, local = jax.device_get(_from_prior(to_device(Sites.of(model)), keys))
    return Draws("prior", latent, hyperparameters, local, {})


@compiled
def _from_prior(sites: Sites, keys: Any) -> Any:
    return jax.vmap(jax.vmap(lambda key: handlers.seed(sites, key)()))(keys)
