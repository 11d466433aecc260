"""NumPyro's own samplers on the program: NUTS, and plain draws from the prior."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro import handlers
from numpyro.infer import NUTS
from numpyro.infer.util import constrain_fn, unconstrain_fn

from bayesfound.arrays import Array
from bayesfound.inference.draws import Draws
from bayesfound.numerics.runtime import in_parallel, progress_bar
from bayesfound.program import run_program, sample_parameters, site_values
from bayesfound.spec import Spec

# Control returns to Python this often, for the progress bar and for Ctrl-C.
_STEPS_PER_CALL = 25


def run_nuts(
    spec: Spec,
    start: tuple[Array, Array, Array],
    draws: int,
    warmup: int,
    target_accept: float,
    rng: np.random.Generator,
) -> Draws:
    """Run one chain from each row of `start`, the latent vectors, scales and local scales."""
    parameters = partial(sample_parameters, spec)
    sites = site_values(spec, *start)
    fixed = {scale.shown for scale in spec.scales} | {scale.name for scale in spec.scales}
    fixed -= {scale.name for scale in spec.scales if scale.is_learned}
    fixed |= {"coef", *(f"effects[{term.label}]" for term in spec.pooled)}
    sites = {name: values for name, values in sites.items() if name not in fixed}
    # Coefficients in the data's units can be almost perfectly correlated.
    joint = {f"z[{each.named(kind)}]" for each in spec.predictors for kind in ("default", "flat")}
    unpenalised = tuple(name for name in sites if name.startswith("coef[") or name in joint)
    is_dense = spec.coordinates("given") and len(spec.unpenalised) <= 100
    kernel = NUTS(
        partial(run_program, spec),
        target_accept_prob=target_accept,
        dense_mass=[unpenalised] if is_dense else False,
    )

    @jax.jit
    def begin(key: Any, values: dict[str, Any]) -> Any:
        return kernel.init(key, warmup, unconstrain_fn(parameters, (), {}, values), (), {})

    def values(position: dict[str, Any]) -> dict[str, Any]:
        sites = constrain_fn(parameters, (), {}, position)
        names = "latent", "scales", "local"
        return dict(zip(names, handlers.substitute(parameters, sites)(), strict=True))

    states = [
        begin(jax.random.key(rng.integers(2**32)), {name: v[chain] for name, v in sites.items()})
        for chain in range(len(start[0]))
    ]
    kept, statistics = run_chains(kernel, states, values, draws, warmup)
    return Draws("nuts", kept["latent"], kept["scales"], kept["local"], statistics)


def run_chains(
    kernel: NUTS, states: list[Any], values: Callable[[Any], Any], draws: int, warmup: int
) -> tuple[dict[str, Array], dict[str, Array]]:
    """Return `values` of each position and the sampler's statistics, by (chain, draw)."""

    def step(state: Any, _: None) -> tuple[Any, Any]:
        state = kernel.sample(state, (), {})
        return state, (
            values(state.z),
            {
                "lp": -state.potential_energy,
                "acceptance_rate": state.accept_prob,
                "diverging": state.diverging,
                "energy": state.energy,
                "n_steps": state.num_steps,
                "step_size": state.adapt_state.step_size,
            },
        )

    scan = jax.jit(lambda state: jax.lax.scan(step, state, length=_STEPS_PER_CALL))
    advance = scan.lower(states[0]).compile()

    def advance_chain(state: Any) -> tuple[Any, Any]:
        state, record = advance(state)
        return state, jax.device_get(record)

    rounds = []
    calls = -(-(warmup + draws) // _STEPS_PER_CALL)
    with progress_bar(calls, "NUTS") as bar:
        for _ in range(calls):
            results = list(in_parallel(advance_chain, states, None))
            states = [state for state, _ in results]
            rounds.append(jax.tree.map(lambda *x: np.stack(x), *(record for _, record in results)))
            bar.update()
    return jax.tree.map(lambda *x: np.concatenate(x, axis=1)[:, warmup : warmup + draws], *rounds)


def run_prior(spec: Spec, draws: int, chains: int, rng: np.random.Generator) -> Draws:
    def draw(key: Any) -> Any:
        return handlers.seed(sample_parameters, key)(spec)

    keys = jax.random.split(jax.random.key(rng.integers(2**32)), (chains, draws))
    latent, scales, local = jax.device_get(jax.jit(jax.vmap(jax.vmap(draw)))(keys))
    return Draws("prior", latent, scales, local, {})
