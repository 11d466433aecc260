"""The whitened engine's chains: their warm-up, which alone adapts, and their draws."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.base.runtime import in_parallel, progress_bar, slices, to_device
from bayesfound.inference.conditional import Quadratic
from bayesfound.inference.convergence import convergence
from bayesfound.inference.gaussian import gaussian_quadratic
from bayesfound.inference.marginal import is_wide
from bayesfound.inference.rows.likelihood import Likelihood
from bayesfound.inference.rows.passes import RowPass
from bayesfound.inference.samplers.draws import Draws, slowest
from bayesfound.inference.samplers.surrogate import noise_direction
from bayesfound.inference.samplers.sweeps import Noise, Problem, Record, Sparse, State, run_sweeps
from bayesfound.inference.samplers.tuning import SWEEPS, Tuning
from bayesfound.inference.unconstrained import UnconstrainedSpace

MOST_SWEEPS = 32  # For each draw that is kept.
_WANTED_EFFICIENCY = 0.2  # Effective draws for each one that is kept.
_THOROUGH_BELOW, _LEAST_EFFICIENCY = 0.12, 1e-3  # Effective draws for each sweep.
_WATCHED_LATENT = 6  # The coordinates that look slowest.
_WEIGHT_DRAWS = 12  # The surrogate's weights are a mean over these, and each costs a pass.
_ROUNDS_PER_TASK = 8  # Between updates of the progress bar.
# A compiled call would run on after Ctrl-C, so its sweeps pass over at most this many values.
_VALUES_PER_CALL = 2**24
_FLAT_RIDGE = 1e-4  # Of a flat coordinate's information.


def _gaussian_log_likelihood(
    quadratic: Quadratic, latent: AnyArray, parameters: AnyArray
) -> AnyArray:
    return -quadratic.count * parameters[0] - quadratic.squares(latent) / 2 / jnp.exp(
        2 * parameters[0]
    )


def build_problem(space: UnconstrainedSpace, theta: Array, latent: Array) -> Problem:
    """Return the posterior, with a surrogate that is expanded about one point."""
    model, (mean, precision) = space.model, space.normal_priors
    log_likelihood: Any
    if model.family.is_quadratic and not is_wide(model):
        quadratic = gaussian_quadratic(model)
        log_likelihood = Partial(_gaussian_log_likelihood, quadratic)
    else:
        # Few sizes, so that data sets of about the same length share their compiled code.
        step = 2 ** max(5, len(model.rows).bit_length() - 4)
        rows = slice(0, len(model.rows))
        log_likelihood = Likelihood(model, model.family).rows(rows, step * -(-rows.stop // step))
    problem = Problem(
        log_likelihood,
        space.prior.total(),
        mean,
        space.joint_prior(precision, sparse=False),
        space.supports,
        (space.members[space.learned] > 0) * 1.0,
        np.append(space.offset[:1], space.offset),
        np.hstack([space.spread[:, :1], space.spread]),
        None,
        None,
        model.family.is_quadratic and not (is_wide(model) and model.latent.with_prior("flat")),
        len(model.family.free),
        tuple(
            Sparse(block.latent.start, block.latent.stop, block.hyperparameters, block.sparsity)
            for block in model.penalised
            if block.sparsity
        ),
    )
    if isinstance(log_likelihood, Partial):
        return replace(problem, gram=quadratic.gram, moment=quadratic.about(mean).moment)
    return relinearised(problem, space, theta[None], latent[None] - mean)


def relinearised(
    problem: Problem,
    space: UnconstrainedSpace,
    thetas: Array,
    xs: Array,
    slopes: Array | None = None,
) -> Problem:
    """Give the surrogate the likelihood's mean weights and mean slope over some draws."""
    model, theta = space.model, thetas.mean(axis=0)
    likelihood = Likelihood(model, model.family.smoothed())
    passes = RowPass(model, likelihood.family)
    direction = noise_direction(space, passes, problem.mean + xs.mean(axis=0), theta)
    variances = np.exp(2 * (thetas - theta) @ direction)
    picks = np.unique(np.linspace(0, len(xs) - 1, _WEIGHT_DRAWS).astype(int))
    weights: Any = 0.0
    for i in picks:
        rows = likelihood.expand(problem.mean + xs[i], space.parameters(thetas[i]))
        weights = weights + variances[i] * rows.positive / len(picks)
    slopes = likelihood.transposed_times(rows.score)[None] if slopes is None else slopes
    gram = likelihood.gram(weights, is_wide(model))
    moment = variances @ slopes / len(xs) + gram.times(xs.mean(axis=0))
    if is_wide(model):  # Its factorisation needs a proper prior on every coordinate.
        flat = model.latent.with_prior("flat")
        gram.ridge[flat] = _FLAT_RIDGE * np.square(gram.rows[:, flat]).sum(axis=0)
    offset = np.append(-direction @ theta, space.offset)
    spread = np.column_stack([direction, space.spread])
    return replace(problem, gram=gram, moment=moment, offset=offset, spread=spread)


class Chains:
    """Chains that start at the rows of `thetas` and `latent`, and have been warmed up."""

    def __init__(
        self,
        space: UnconstrainedSpace,
        problem: Problem,
        tuning: Tuning,
        starts: tuple[Array, Array],
        rng: np.random.Generator,
    ) -> None:
        self._space, self._problem, self._tuning = space, to_device(problem), tuning
        self._host = problem
        calls = SWEEPS * sum(map(np.size, jax.tree.leaves(problem))) // _VALUES_PER_CALL
        self._pieces = slices(SWEEPS, max(1, SWEEPS >> calls.bit_length()))
        self._states = [
            State(theta, np.zeros(tuning.locals), latent - problem.mean)
            for theta, latent in zip(*starts, strict=True)
        ]
        self._efficiency = 0.0  # Effective draws for each sweep, in the last stage.
        self._rngs = rng.spawn(len(self._states))
        with progress_bar(9, "Warming up") as bar:
            for stage in self._schedule():
                self._stage(*stage)
                bar.update()

    def _schedule(self) -> Iterator[tuple[int, float, bool]]:
        """Yield each stage's rounds, its gain, and whether it refits the surrogate."""
        if not self._tuning.is_thorough:
            yield from [(2, 1.0, True), (4, 0.6, False)]
            if self._efficiency < 2 * _THOROUGH_BELOW:
                yield from [(2, 0.5, True), (5, 0.4, False)]
            self._tuning.is_thorough = self._efficiency < _THOROUGH_BELOW
        if self._tuning.is_thorough:
            early = (
                (2, 3) if self._host.is_exact and not is_wide(self._space.model) else (2, 3, 4, 8)
            )
            yield from [*((rounds, 0.8, True) for rounds in early), (7, 0.3, False)]

    def _stage(self, rounds: int, gain: float, relinearise: bool) -> None:
        """Adapt step sizes after each round, and the rest to all rounds but the first."""
        records = []
        for _ in range(rounds):
            results = list(in_parallel(self._round, range(len(self._states)), None))
            record, noise = jax.tree.map(lambda *x: np.stack(x), *results)
            self._tuning.adapt(record, noise, gain)
            records.append(record)
        state, slopes = jax.tree.map(
            lambda *x: np.hstack(x), *((r.state, r.slope) for r in records[1:])
        )
        series = np.concatenate(
            [state.theta, state.x[..., slowest(state.x, _WATCHED_LATENT)]], axis=2
        )
        sizes = np.nan_to_num(convergence(np.moveaxis(series, 2, 0))[0])
        self._efficiency = max(
            float(np.sort(sizes)[:2].mean()) / series[..., 0].size, _LEAST_EFFICIENCY
        )
        thetas, xs = (np.concatenate(values[:, :-1]) for values in (state.theta, state.x))
        self._tuning.refit(
            thetas,
            xs[:, self._space.model.latent.sparse_coordinates],
            self._efficiency * len(thetas),
        )
        if relinearise and not self._host.is_exact:
            slopes = np.concatenate(slopes[:, 1:])
            self._host = relinearised(self._host, self._space, thetas, xs, slopes)
            self._problem = to_device(self._host)

    def _round(self, chain: int) -> tuple[Record, Noise]:
        noise = self._tuning.noise(self._rngs[chain])
        first, *others = (self._sweep(chain, noise, piece) for piece in self._pieces)
        if others:
            return jax.tree.map(lambda *x: np.concatenate(x), first, *others), noise
        return first, noise

    def _sweep(self, chain: int, noise: Noise, piece: slice) -> Record:
        own = Noise(*(values[piece] for values in noise))
        result = run_sweeps(self._problem, self._tuning.plan, self._states[chain], own)
        record = jax.tree.map(np.asarray, result)
        self._states[chain] = State(*(values[-1] for values in record.state))
        return record

    def draws(self, count: int) -> Iterator[Draws]:
        """Yield `count` draws a chain; then, again and again, ones from twice as long a run."""
        sweeps = min(MOST_SWEEPS // 2, math.ceil(_WANTED_EFFICIENCY / self._efficiency + 0.5))
        kept = self._run(count, sweeps)
        while True:
            theta, log_local, x, density, acceptance = map(np.concatenate, kept)
            latent, hyperparameters = x + self._host.mean, self._space.hyperparameters(theta)
            chains, local = len(self._states), np.exp(log_local)
            yield Draws.of("whitened", chains, latent, hyperparameters, density, acceptance, local)
            if 2 * sweeps > MOST_SWEEPS:
                return
            more = zip(kept, self._run(count, sweeps), strict=True)
            kept, sweeps = [np.hstack(pair)[:, 1::2] for pair in more], 2 * sweeps

    def _run(self, count: int, sweeps: int) -> list[Array]:
        def advance(chain: int, rounds: slice) -> list[Array]:
            parts = []
            for i in range(rounds.start, rounds.stop):
                record = self._round(chain)[0]
                kept = slice((-1 - i * SWEEPS) % sweeps, None, sweeps)
                parts.append(
                    [x[kept].copy() for x in (*record.state, record.density, record.acceptance)]
                )
            return [np.concatenate(values) for values in zip(*parts, strict=True)]

        tasks, results = slices(-(-count * sweeps // SWEEPS), _ROUNDS_PER_TASK), []
        with progress_bar(len(tasks), "Sampling") as bar:
            for task in tasks:
                chains = in_parallel(partial(advance, rounds=task), range(len(self._states)), None)
                results.append([np.stack(values) for values in zip(*chains, strict=True)])
                bar.update()
        return [np.hstack(values)[:, :count] for values in zip(*results, strict=True)]
