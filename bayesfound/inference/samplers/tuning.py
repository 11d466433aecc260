"""What the whitened engine adapts in warm-up, and the random numbers that follow from it."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.inference.samplers.sweeps import Noise, Plan, Record, Reference

SWEEPS = 32  # In a round, which for all but large problems is one compiled call.
_WHITENED_MOVES = 2
_PLAIN_MOVES, _PLAIN_MOVES_WITH_LOCALS = 6, 3
_LOCAL_REPEATS = 3
_MOST_KICKS = 32
_INNER_SCORES = np.linspace(-2.75, 2.75, 23)
_OUTER_SCORES = np.array([0.5, 1.0, 2.0, 3.0])
_TAIL_STRETCHES = [1.5, 2.5, 4, 8]  # Of the steps between the outer scores.
_TAIL_WEIGHT = 0.4  # Of the sinh that shapes a reference with no marginals to follow.
_INFLATION, _LEAST_VARIANCE, _JITTER = 1.15, 0.5, 1e-4  # Of a refitted reference.
# Ranges of random multipliers: of a quarter turn, of a thorough sweep's path, and of its steps.
_TURNS, _LONG_TURNS = (0.85, 1.15), (0.8, 2.5)
_USUAL_STEPS, _SHORT_STEPS = (0.8, 1.2), (0.2, 6)
_LOCAL_STEP = 2.5  # The longest, in a log local scale.
# Each step size's target acceptance rate, how fast its log follows the error, and its limit.
_ANGLE_TARGET, _ANGLE_SPEED, _WIDEST_ANGLE = 0.8, 2, 2.2
_FRESH_TARGET, _FRESH_SPEED = 0.3, 4
_WEAK_TARGET, _WEAK_SPEED = 0.5, 2
_WALK_TARGET, _WALK_SPEED, _LONGEST_WALK = 0.4, 3, 10


def _reference(inner: Array) -> Reference:
    """Complete knots at the inner scores with ever wider steps, which make heavy tails."""
    reach = np.cumsum(np.diff(_OUTER_SCORES, prepend=0) * _TAIL_STRETCHES) / 0.5
    below = inner[:, :1] - (inner[:, 2:3] - inner[:, :1]) * reach[::-1]
    above = inner[:, -1:] + (inner[:, -1:] - inner[:, -3:-2]) * reach
    outer = _INNER_SCORES[-1] + _OUTER_SCORES
    scores, size = np.concatenate([-outer[::-1], _INNER_SCORES, outer]), len(inner)
    return Reference(np.hstack([below, inner, above]), scores, np.zeros(size), *[np.eye(size)] * 2)


def reference_like(thetas: Array) -> Reference:
    """Return a reference with the marginals of many independent draws."""
    if not thetas.size:
        return reference_about(np.zeros(0), np.zeros(0))
    return _reference(np.quantile(thetas, special.ndtr(_INNER_SCORES), axis=0).T)


def reference_about(centre: Array, sd: Array) -> Reference:
    return _reference(
        centre[:, None] + sd[:, None] * np.sinh(_TAIL_WEIGHT * _INNER_SCORES) / _TAIL_WEIGHT
    )


@dataclass(eq=False)
class Tuning:
    """A thorough sweep adds random walks and longer paths, for posteriors that need them."""

    reference: Reference
    size: int
    resolution: Array  # (locals,) the data's sd over σ where the prior's tails are heavy, else 0
    is_informed: bool  # Whether the reference's shape comes from the surrogate's marginal.
    is_thorough: bool = False
    angle: float = 0.8
    freshness: float = 1.0
    weakness: float = 0.5
    shear: Array = field(init=False)
    walks: Array = field(init=False)  # (whitened, rescaling, holding) × axes

    def __post_init__(self) -> None:
        knots, middle = self.reference.knots, len(self.reference.scores) // 2
        self.shear = np.zeros(self.locals)
        self.walks = np.tile(knots[:, middle + 4] - knots[:, middle - 4], (3, 1))

    @property
    def locals(self) -> int:
        return len(self.resolution)

    @property
    def plan(self) -> Plan:
        # With local scales each whitened move costs a factorisation that could serve a new sweep.
        whitened = _WHITENED_MOVES if self.is_thorough and not self.locals else 1
        plain = (
            min(_PLAIN_MOVES_WITH_LOCALS if self.locals else _PLAIN_MOVES, 2 * self.walks.shape[1])
            * self.is_thorough
        )
        persistence = np.sqrt(1 - self.freshness**2)
        return Plan(
            self.reference,
            persistence,
            np.int64(whitened),
            np.int64(plain),
            self.weakness * self.resolution,
            self.shear,
        )

    def noise(self, rng: np.random.Generator) -> Noise:
        turn = np.pi / 2 * rng.uniform(*_TURNS, SWEEPS)
        if self.is_thorough and not self.locals:
            turn *= rng.uniform(*_LONG_TURNS, SWEEPS)
        # Some shorter steps free a chain from a place where the usual ones always fail.
        angle = self.angle * np.minimum(
            rng.uniform(*_USUAL_STEPS, SWEEPS), rng.uniform(*_SHORT_STEPS, SWEEPS)
        )
        kicks = np.ceil(turn / angle).astype(int)
        angle, kicks = turn / kicks, np.minimum(kicks, _MOST_KICKS)
        shifts = self._shifts(rng, [0] * _WHITENED_MOVES)
        shifts[:, 0, :-1] = rng.standard_normal((SWEEPS, self.walks.shape[1]))
        shape = SWEEPS, 1 + self.resolution.any(), _LOCAL_REPEATS, self.locals
        return Noise(
            rng.standard_normal((SWEEPS, self.size)),
            angle,
            kicks,
            rng.standard_exponential(SWEEPS),
            shifts,
            self._shifts(rng, [1, 2] * (_PLAIN_MOVES // 2)),
            np.stack(
                [rng.uniform(-_LOCAL_STEP, _LOCAL_STEP, shape), rng.standard_exponential(shape)],
                axis=3,
            ),
            rng.standard_exponential(SWEEPS),
        )

    def _shifts(self, rng: np.random.Generator, kinds: list[int]) -> Array:
        """Return a step along one random axis for each move, and then its threshold."""
        axes, shape = self.walks.shape[1], (SWEEPS, len(kinds), 1)
        is_chosen = rng.integers(max(axes, 1), size=shape) == np.arange(axes)
        steps = is_chosen * self.walks[kinds] * rng.standard_normal(shape)
        return np.concatenate([steps, rng.standard_exponential(shape)], axis=2)

    def adapt(self, record: Record, noise: Noise, gain: float) -> None:
        """Move each step size toward its acceptance rate, given all chains' sweeps of one round."""
        plan = self.plan
        self.angle = min(
            _WIDEST_ANGLE,
            self.angle * math.exp(_ANGLE_SPEED * gain * (record.acceptance.mean() - _ANGLE_TARGET)),
        )
        rate = record.whitened_acceptance[..., 0].mean()
        self.freshness = min(
            1.0, self.freshness * math.exp(_FRESH_SPEED * gain * (rate - _FRESH_TARGET))
        )
        self.weakness *= math.exp(
            _WEAK_SPEED * gain * (record.weak_acceptance.mean() - _WEAK_TARGET)
        )
        whitened, plain = slice(1, plan.whitened_moves), plan.plain_moves
        moves = [(noise.shifts[..., whitened, :-1], record.whitened_acceptance[..., whitened])]
        for own in (slice(0, plain, 2), slice(1, plain, 2)):
            moves.append((noise.plain_shifts[..., own, :-1], record.plain_acceptance[..., own]))
        for walk, (shifts, rates) in zip(self.walks, moves, strict=True):
            tried = shifts != 0
            excess = np.einsum("csma,csm->a", tried, rates - _WALK_TARGET) / (
                tried.sum(axis=(0, 1, 2)) + 1
            )
            walk[:] = np.minimum(walk * np.exp(_WALK_SPEED * gain * excess), _LONGEST_WALK)

    def refit(self, thetas: Array, sparse: Array, effective: float) -> None:
        """Fit to warm-up draws of θ and the sparse coefficients with this effective size."""
        # A coefficient that is clearly not 0 keeps its prior sd as τ moves. Under light tails
        # the local scale resists, and makes up only half.
        clarity = sparse.mean(axis=0) ** 2 / (np.square(sparse).mean(axis=0) + 1e-300)
        self.shear = clarity**2 * np.where(self.resolution > 0, 1.0, 0.5)
        size = thetas.shape[1]
        if not size:
            return
        if not self.is_informed:
            self.reference = reference_about(thetas.mean(axis=0), thetas.std(axis=0) + _JITTER)
        knots, scores = self.reference[:2]
        drawn = np.array(
            [np.interp(x, own, scores) for x, own in zip(thetas.T, knots, strict=True)]
        )
        scatter, trust = np.atleast_2d(np.cov(drawn)), effective / (effective + 2 * size + 4)
        covariance = trust * scatter + (1 - trust) * np.diag(
            np.maximum(np.diag(scatter), _LEAST_VARIANCE)
        )
        root = np.linalg.cholesky(_INFLATION * covariance + _JITTER * np.eye(size))
        self.reference = Reference(knots, scores, drawn.mean(axis=1), root, np.linalg.inv(root))
