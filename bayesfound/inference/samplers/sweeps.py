"""The whitened engine's compiled moves. Each is an exact Metropolis move on the true posterior.

With the surrogate's mean m(θ) and factor C(θ), the coefficients are β = m + Cz, and z is nearly
standard normal whatever θ is. A sweep moves z by Hamiltonian steps, then θ with z held, and then,
if asked, θ with β rescaled or held, and the local scales given β.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bayesfound.base.arrays import AnyArray
from bayesfound.base.runtime import compiled
from bayesfound.priors.hyperparameters import Supports
from bayesfound.priors.joint import JointPrior, Precision
from bayesfound.terms.base import Sparsity


class Sparse(NamedTuple):
    start: int
    stop: int
    hyperparameters: tuple[int, ...]
    sparsity: Sparsity


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Problem:
    """The posterior, and its surrogate. Coefficients are measured from their prior `mean`."""

    log_likelihood: Any  # A pytree function of the latent vector and the log parameters.
    log_prior: Any  # One of the learned hyperparameters.
    mean: AnyArray
    joint_prior: JointPrior
    supports: Supports  # Of θ.
    members: AnyArray  # (axes, p) 1 where a coordinate's prior sd goes with an axis
    offset: AnyArray  # (log σ, unconstrained hyperparameters) = offset + θ·spread
    spread: AnyArray
    gram: Any
    moment: AnyArray
    is_exact: bool = field(metadata={"static": True})  # Whether the surrogate is the likelihood.
    parameters: int = field(metadata={"static": True})
    sparse: tuple[Sparse, ...] = field(metadata={"static": True})

    def prior(self, theta: AnyArray, log_local: AnyArray) -> tuple[Precision, AnyArray]:
        """Return the coefficients' prior, and the log density of θ and the log local scales."""
        free = (self.offset + theta @ self.spread)[1:]
        sds, densities = self.local_priors(theta, log_local)
        precision = self.joint_prior.at(free, self.scattered(sds**-2))
        total = self.log_prior(self.supports.constrained(theta)) + densities.sum()
        return precision, total + self.supports.log_jacobian(theta).sum()

    def local_priors(self, theta: AnyArray, log_local: AnyArray) -> tuple[AnyArray, AnyArray]:
        hyperparameters, start = jnp.exp(self.offset + theta @ self.spread)[1:], 0
        sds, densities = [jnp.zeros(0)], [jnp.zeros(0)]
        for block in self.sparse:
            own, start = (
                log_local[start:][: block.stop - block.start],
                start + block.stop - block.start,
            )
            sds.append(
                block.sparsity.sd(jnp.exp(own), [hyperparameters[i] for i in block.hyperparameters])
            )
            densities.append(block.sparsity.local_prior().log_prob(jnp.exp(own)) + own)
        return jnp.concatenate(sds), jnp.concatenate(densities)

    def gathered(self, x: AnyArray) -> AnyArray:
        return jnp.concatenate([x[:0], *(x[block.start : block.stop] for block in self.sparse)])

    def scattered(self, values: AnyArray) -> AnyArray:
        whole = jnp.zeros_like(self.mean)
        for block in self.sparse:
            own, values = jnp.split(values, [block.stop - block.start])
            whole = whole.at[block.start : block.stop].set(own)
        return whole

    def likelihood(self, x: AnyArray, theta: AnyArray) -> AnyArray:
        point = self.offset + theta @ self.spread
        return self.log_likelihood(self.mean + x, point[1 : 1 + self.parameters])

    def frame(self, theta: AnyArray, precision: Precision) -> Frame:
        log_noise = self.offset[0] + theta @ self.spread[:, 0]
        factor = precision.added_to(self.gram, jnp.exp(2 * log_noise)).factor()
        log_volume = len(self.mean) * log_noise - factor.log_determinant / 2
        return Frame(factor, factor.forward(self.moment), jnp.exp(log_noise), log_volume)

    def locate(self, state: State) -> tuple[Frame, AnyArray]:
        """Return a state's frame, and its coefficients as that frame's z."""
        precision = self.prior(state.theta, state.log_local)[0]
        frame = self.frame(state.theta, precision)
        pulled = self.gram.times(state.x) + frame.noise**2 * precision.times(state.x)
        return frame, (frame.factor.forward(pulled) - frame.centre) / frame.noise


class Frame(NamedTuple):
    """β = factor.backward(centre + noise·z)."""

    factor: Any
    centre: AnyArray
    noise: AnyArray
    log_volume: AnyArray

    def coefficients(self, z: AnyArray) -> AnyArray:
        return self.factor.backward(self.centre + self.noise * z)


class State(NamedTuple):
    theta: AnyArray
    log_local: AnyArray
    x: AnyArray


class Reference(NamedTuple):
    """A distribution of θ: each axis maps piecewise linearly to a score, and those are normal."""

    knots: AnyArray  # (axes, points)
    scores: AnyArray  # (points,)
    centre: AnyArray
    root: AnyArray
    inverse: AnyArray

    def whitened(self, theta: AnyArray) -> tuple[AnyArray, AnyArray]:
        """Return θ as standard normals, and its log density."""
        scores, slopes = jax.vmap(_interpolate, (0, 0, None))(theta, self.knots, self.scores)
        normals = self.inverse @ (scores - self.centre)
        return normals, jnp.log(slopes).sum() - normals @ normals / 2

    def coloured(self, normals: AnyArray) -> AnyArray:
        scores = self.centre + self.root @ normals
        return jax.vmap(_interpolate, (0, None, 0))(scores, self.scores, self.knots)[0]


class Plan(NamedTuple):
    reference: Reference
    persistence: AnyArray  # 0 proposes θ from the reference; near 1, close to where it is.
    whitened_moves: AnyArray  # The first is from the reference, and any others are random walks.
    plain_moves: AnyArray  # Even ones rescale the coefficients, and odd ones hold them.
    weak_sd: AnyArray  # (locals,) over σ: the prior sd below which the data say little.
    shear: AnyArray  # (locals,) how far each local scale makes up for a whitened move of its τ


class Noise(NamedTuple):
    """The random numbers of one sweep. Thresholds are standard exponential."""

    momentum: AnyArray  # (p,)
    angle: AnyArray
    kicks: AnyArray
    threshold: AnyArray
    shifts: AnyArray  # (moves, axes + 1): a step and its threshold, for the whitened moves
    plain_shifts: AnyArray
    local_steps: AnyArray  # (moves, repeats, 2, locals): steps and their thresholds
    weak_threshold: AnyArray


class Record(NamedTuple):
    state: State
    density: AnyArray
    slope: AnyArray  # The log likelihood's gradient where the sweep began.
    acceptance: AnyArray
    whitened_acceptance: AnyArray
    plain_acceptance: AnyArray
    weak_acceptance: AnyArray


@compiled
def run_sweeps(problem: Problem, plan: Plan, state: State, noise: Noise) -> Record:
    """Make one sweep for each entry along the first axis of `noise`."""

    def sweep(carry: Any, noise: Noise) -> tuple[Any, Record]:
        state, located, is_first = carry
        if problem.sparse:
            frame, z = problem.locate(state)
        else:
            frame, z = jax.lax.cond(
                plan.plain_moves + is_first > 0, lambda: problem.locate(state), lambda: located
            )
        move = _exact_draw if problem.is_exact else _hamiltonian
        state, z, density, slope, acceptance = move(problem, state, frame, z, noise)
        rates = jnp.zeros(len(noise.shifts)), jnp.zeros(len(noise.plain_shifts))
        if len(state.theta):
            state, frame, density, first = _whitened_moves(
                problem, plan, state, frame, z, density, noise
            )
            state, density, second = _plain_moves(problem, plan, state, density, noise)
            rates = first, second
        weak_rate = 0.0
        if any(block.sparsity.is_heavy_tailed for block in problem.sparse):
            state, weak_rate = _weak_move(problem, plan, state, noise)
        if problem.sparse:
            state = _local_moves(problem, state, noise)
        return (state, (frame, z), 0), Record(state, density, slope, acceptance, *rates, weak_rate)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(problem.locate, state))
    return jax.lax.scan(sweep, (state, blank, 1), noise)[1]


def log_prior(problem: Problem, state: State) -> AnyArray:
    precision, total = problem.prior(state.theta, state.log_local)
    return total + (precision.log_determinant - state.x @ precision.times(state.x)) / 2


def _decide(gain: AnyArray, threshold: AnyArray, new: Any, old: Any) -> tuple[Any, AnyArray]:
    """Return the state that Metropolis's rule picks, and the probability of the new one."""
    gain = jnp.where(jnp.isfinite(gain), gain, -jnp.inf)
    chosen = jax.tree.map(lambda a, b: jnp.where(gain + threshold > 0, a, b), new, old)
    return chosen, jnp.exp(jnp.minimum(gain, 0))


def _exact_draw(
    problem: Problem, state: State, frame: Frame, z: AnyArray, noise: Noise
) -> tuple[Any, ...]:
    state = state._replace(x=frame.coefficients(noise.momentum))
    density = log_prior(problem, state) + problem.likelihood(state.x, state.theta)
    return state, noise.momentum, density, jnp.zeros(0), 1.0


def _hamiltonian(
    problem: Problem, state: State, frame: Frame, z: AnyArray, noise: Noise
) -> tuple[Any, ...]:
    """Rotate (z, momentum) exactly as a standard normal would, and kick with what it lacks."""
    precision, constant = problem.prior(state.theta, state.log_local)
    constant += precision.log_determinant / 2
    cosine, sine = jnp.cos(noise.angle), jnp.sin(noise.angle)

    def step(i: AnyArray, carry: Any) -> Any:
        z, momentum, _, first = carry
        x = frame.coefficients(z)
        value, slope = jax.value_and_grad(problem.likelihood)(x, state.theta)
        pull = precision.times(x)
        here = constant + value - x @ pull / 2, x, slope
        is_end = (i == 0) | (i == noise.kicks)
        force = frame.noise * frame.factor.forward(slope - pull) + z
        momentum += jnp.where(is_end, 0.5, 1) * noise.angle * force
        c, s = jnp.where(i < noise.kicks, cosine, 1), jnp.where(i < noise.kicks, sine, 0)
        first = jax.tree.map(lambda a, b: jnp.where(i == 0, a, b), here, first)
        return c * z + s * momentum, c * momentum - s * z, here, first

    blank = jnp.zeros(()), z, z
    end, momentum, last, first = jax.lax.fori_loop(
        0, noise.kicks + 1, step, (z, noise.momentum, blank, blank)
    )
    gain = last[0] - first[0] + (noise.momentum @ noise.momentum - momentum @ momentum) / 2
    (z, density, x), rate = _decide(gain, noise.threshold, (end, *last[:2]), (z, *first[:2]))
    return state._replace(x=x), z, density, first[2], rate


def _whitened_moves(
    problem: Problem,
    plan: Plan,
    state: State,
    frame: Frame,
    z: AnyArray,
    density: AnyArray,
    noise: Noise,
) -> tuple[Any, ...]:
    def move(i: AnyArray, carry: Any) -> Any:
        state, frame, density, rates = carry
        shift, threshold = noise.shifts[i, :-1], noise.shifts[i, -1]
        normals, before = plan.reference.whitened(state.theta)
        fresh = plan.persistence * normals + jnp.sqrt(1 - plan.persistence**2) * shift
        theta = jnp.where(i == 0, plan.reference.coloured(fresh), state.theta + shift)
        balance = jnp.where(i == 0, before - plan.reference.whitened(theta)[1], 0)

        growth = problem.gathered((theta - state.theta) @ problem.members)
        log_local = state.log_local - plan.shear * growth
        moved = problem.frame(theta, problem.prior(theta, log_local)[0])
        new = State(theta, log_local, moved.coefficients(z))
        total = log_prior(problem, new) + problem.likelihood(new.x, theta)
        gain = total - density + moved.log_volume - frame.log_volume + balance
        chosen, rate = _decide(gain, threshold, (new, moved, total), (state, frame, density))
        return *chosen, rates.at[i].set(rate)

    start = state, frame, density, jnp.zeros(len(noise.shifts))
    return jax.lax.fori_loop(0, plan.whitened_moves, move, start)


def _plain_moves(
    problem: Problem, plan: Plan, state: State, density: AnyArray, noise: Noise
) -> tuple[Any, ...]:
    def move(i: AnyArray, carry: Any) -> Any:
        state, density, rates = carry
        shift, threshold = noise.plain_shifts[i, :-1], noise.plain_shifts[i, -1]
        growth = shift @ problem.members
        stretch = jnp.where(i % 2 == 0, growth, 0)
        # Where β is held, the local scales make up for τ, so that its prior hardly changes.
        log_local = state.log_local - problem.gathered(growth - stretch)
        new = State(state.theta + shift, log_local, state.x * jnp.exp(stretch))
        total = log_prior(problem, new) + problem.likelihood(new.x, new.theta)
        gain = total - density + stretch.sum()
        chosen, rate = _decide(gain, threshold, (new, total), (state, density))
        return *chosen, rates.at[i].set(rate)

    start = state, density, jnp.zeros(len(noise.plain_shifts))
    return jax.lax.fori_loop(0, plan.plain_moves, move, start)


def _local_moves(problem: Problem, state: State, noise: Noise) -> State:
    """Given β and θ the local scales are independent, so all take random walks at once."""
    coefficients = problem.gathered(state.x)

    def density(log_local: AnyArray) -> AnyArray:
        sds, prior = problem.local_priors(state.theta, log_local)
        return prior - jnp.log(sds) - (coefficients / sds) ** 2 / 2

    return state._replace(log_local=_walk_each(density, state.log_local, noise.local_steps[0]))


def _weak_move(problem: Problem, plan: Plan, state: State, noise: Noise) -> tuple[State, AnyArray]:
    """Move the local scales that the data hardly see under their prior, and β in proportion.

    Given β they could only creep. The walk keeps their prior, so the likelihood alone judges it.
    """
    sigma = jnp.exp(problem.offset[0] + state.theta @ problem.spread[:, 0])

    def density(log_local: AnyArray) -> AnyArray:
        sds, prior = problem.local_priors(state.theta, log_local)
        return jnp.where(sds < sigma * plan.weak_sd, prior, -jnp.inf)

    log_local = _walk_each(density, state.log_local, noise.local_steps[1])
    before, after = (problem.local_priors(state.theta, v)[0] for v in (state.log_local, log_local))
    new = State(state.theta, log_local, state.x * (1 + problem.scattered(after / before - 1)))
    gain = problem.likelihood(new.x, state.theta) - problem.likelihood(state.x, state.theta)
    return _decide(gain, noise.weak_threshold, new, state)


def _walk_each(density: Any, start: AnyArray, steps: AnyArray) -> AnyArray:
    """Take Metropolis steps on independent coordinates. One with no density stays where it is."""

    def move(carry: Any, numbers: AnyArray) -> tuple[Any, None]:
        proposed = carry[0] + numbers[0]
        new = proposed, density(proposed)
        return _decide(new[1] - carry[1], numbers[1], new, carry)[0], None

    return jax.lax.scan(move, (start, density(start)), steps)[0][0]


def _interpolate(x: AnyArray, xs: AnyArray, ys: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Return a piecewise-linear function, continued beyond its ends, and its slope."""
    i = (x > xs[1:-1]).sum()
    slope = (ys[i + 1] - ys[i]) / (xs[i + 1] - xs[i])
    return ys[i] + slope * (x - xs[i]), slope
