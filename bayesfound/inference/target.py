"""The marginal posterior of the scales, θ = log(learned scales), for Gaussian noise."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import jax
import numpy as np

from bayesfound.arrays import Array
from bayesfound.numerics.marginal import Conditional, Quadratic, condition, derivatives, draw_batch
from bayesfound.numerics.runtime import in_parallel, padded, slices
from bayesfound.numerics.triangular import invert, triangular_factor
from bayesfound.priors import DEFAULT_WIDTH, PriorDensity
from bayesfound.spec import Spec

_OVERLAP = 0.3
# About this many numbers a batch keeps the factorisations in a core's cache.
_BATCH_VALUES = 400_000
# Less work than this is not worth handing to a thread.
_TASK_VALUES = 600_000
# Less overhead than jax.device_put, which shows on small models.
_to_device = jax.jit(lambda arrays: arrays)


@dataclass(frozen=True, eq=False)
class Local:
    """A log density with its derivatives at one point."""

    point: Array
    value: float
    gradient: Array
    hessian: Array


class Target:
    """p(θ | y) and p(latent | θ, y), when the unpenalised coordinates are N(mean, 1/precision).

    Internally those coordinates are centred and rotated until both their prior and their
    cross-product are diagonal, and the largest diagonal block is moved to the front.
    """

    def __init__(self, spec: Spec, mean: Array, precision: Array) -> None:
        self.spec, self.mean, self.precision = spec, mean, precision
        self.learned = [i for i, scale in enumerate(spec.scales) if scale.is_learned]
        self.learns_noise = spec.scales[0].is_learned
        # The latent coordinates that each axis of θ governs, besides σ's.
        self.blocks = {
            a: spec.layout.penalised[i - 1].latent for a, i in enumerate(self.learned) if i
        }
        self.prior = PriorDensity([s.prior for s in spec.scales if s.prior and s.is_learned])
        self._offset, self._spread = _scale_map(spec, self.learned)

        columns, response = spec.reduced
        free, size = len(mean), spec.layout.size
        self._rotation, rotated_precision = _diagonalise(
            columns[:, :free], precision, spec.rough_noise
        )
        blocks = [block.latent for block in spec.layout.penalised]
        lead = max([slice(0, free), *blocks], key=lambda block: block.stop - block.start)
        self._order = np.r_[lead, : lead.start, lead.stop : size].astype(int)
        self._inverse_order = np.argsort(self._order)
        self._penalties = np.zeros((len(blocks), size))
        for penalty, block in zip(self._penalties, blocks, strict=True):
            penalty[self._inverse_order[block]] = 1

        response = response - columns[:, :free] @ mean
        columns = np.hstack([columns[:, :free] @ self._rotation, columns[:, free:]])[:, self._order]
        leading, rest = np.hsplit(columns, [lead.stop - lead.start])
        self._quadratic = _to_device(
            Quadratic(
                lead=np.square(leading).sum(axis=0),
                cross=leading.T @ rest,
                rest=rest.T @ rest,
                moment=response @ columns,
                root=np.column_stack([columns, response]),
                precision=np.append(rotated_precision, np.zeros(size - free))[self._order],
                penalties=self._penalties,
                count=np.float64(spec.count),
            )
        )
        work = (size + 1) * (rest.shape[1] + 2)
        self._batch = 2 ** int(np.log2(np.clip(_BATCH_VALUES / work, 4, 256)))
        self._task = self._batch * max(1, _TASK_VALUES // (work * self._batch))

    @classmethod
    def of(cls, spec: Spec) -> "Target":
        """Return the exact target. A coefficient prior that is not normal is left nearly flat."""
        layout = spec.layout
        mean, precision = np.zeros((2, len(layout.order)))
        precision[layout.coordinates("default")] = (DEFAULT_WIDTH * spec.spread) ** -2
        for j in layout.coordinates("given"):
            vague = 0.0, 1e4 * spec.typical_coefficient(j)
            mean[j], deviation = layout.column(j).prior.normal or vague
            precision[j] = deviation**-2
        return cls(spec, mean, precision)

    @cached_property
    def bounds(self) -> tuple[Array, Array]:
        """The range of θ: the priors' supports, above a floor that stands for zero."""
        typical = np.array([self.spec.scales[i].typical for i in self.learned])
        lower, upper = self.prior.lower, self.prior.upper
        floor = np.where(np.equal(self.learned, 0), 1e-17, 1e-30) * typical
        return np.log(np.maximum(lower, floor)) + 1e-12, np.log(upper) - 1e-12

    @cached_property
    def overlapping(self) -> list[int]:
        """The axes of θ whose terms can explain much the same variation as another's."""
        columns, blocks = self.spec.reduced[0], self.blocks
        # A block's own cross-product is diagonal.
        own = {axis: np.linalg.norm(self.spec.information[part]) for axis, part in blocks.items()}
        axes = set()
        for a, b in combinations(blocks, 2):
            shared = np.square(columns[:, blocks[a]].T @ columns[:, blocks[b]]).sum()
            if shared > _OVERLAP * own[a] * own[b]:
                axes |= {a, b}
        return sorted(axes)

    def log_scales(self, theta: Array) -> Array:
        """Return the logs of all the scales, fixed and tied ones included."""
        return self._offset + theta @ self._spread

    def conditional(self, theta: Array) -> Conditional:
        return condition(self._quadratic, self.log_scales(theta))

    def local(self, theta: Array, jacobian: bool) -> Local:
        """Expand the log density of θ, or without `jacobian` that of the scales themselves."""
        fit = self.conditional(theta)
        scales = np.exp(theta)
        density, slope, curvature = self.prior(scales[None])[:, 0]
        value = float(fit.log_density + density.sum() + jacobian * theta.sum())
        if not np.isfinite(value):
            return Local(theta, -np.inf, np.zeros_like(theta), np.eye(len(theta)))
        gradient, hessian = derivatives(
            fit, self._penalties, self.spec.count, self.log_scales(theta)
        )
        gradient = self._spread @ gradient + scales * slope + jacobian
        prior_hessian = np.diag(scales * slope + scales**2 * curvature)
        return Local(
            theta, value, gradient, self._spread @ hessian @ self._spread.T + prior_hessian
        )

    def evaluate(self, thetas: Array, noise: Array | None = None) -> tuple[Array, Array, Array]:
        """Return each row's log density and misfit, and a latent draw if `noise` is given."""
        log_scales, batch = self.log_scales(thetas), self._batch
        density, misfit = np.empty((2, len(thetas)))
        draws = np.empty((0 if noise is None else len(thetas), self.spec.layout.size))
        silence = np.zeros((batch, draws.shape[1]))

        def run(task: slice) -> None:
            parts = [
                slice(i, min(i + batch, task.stop)) for i in range(task.start, task.stop, batch)
            ]
            # JAX returns at once, so it works through the batches while this thread reads them.
            pending = [
                draw_batch(
                    self._quadratic,
                    padded(log_scales[part], batch),
                    silence if noise is None else padded(noise[part], batch),
                )
                for part in parts
            ]
            for part, result in zip(parts, pending, strict=True):
                values = np.asarray(result)[: part.stop - part.start]
                density[part], misfit[part] = values[:, :2].T
                if noise is not None:
                    draws[part] = self.to_latent(values[:, 2:])
            with np.errstate(over="ignore", invalid="ignore"):
                density[task] += (self.prior(np.exp(thetas[task]))[0] + thetas[task]).sum(axis=1)

        list(in_parallel(run, slices(len(thetas), self._task), "Sampling"))
        return density, misfit, draws

    def to_latent(self, internal: Array, centred: bool = False) -> Array:
        """Map internal coordinates, on the last axis, to the layout's."""
        latent, free = internal[..., self._inverse_order], len(self.mean)
        latent[..., :free] = latent[..., :free] @ self._rotation.T + (0 if centred else self.mean)
        return latent

    def covariance_root(self, fit: Conditional) -> Array:
        """Return F, of shape (p, p), with FᵀF the covariance of the latent vector."""
        lead = len(fit.mean) - fit.loadings.shape[1]
        own = np.eye(lead, len(fit.mean)) * np.sqrt(fit.variance)
        return self.to_latent(np.vstack([own, fit.loadings.T]), centred=True)

    def degrees_of_freedom(self, fit: Conditional) -> Array:
        """Return each latent coordinate's edf: one less its posterior over its prior variance."""
        free = len(self.mean)
        variance, precision = fit.variance[self._inverse_order], fit.precision[self._inverse_order]
        variance[:free], precision[:free] = self._rotation**2 @ variance[:free], self.precision
        variance += np.square(self.to_latent(fit.loadings.T, centred=True)).sum(axis=0)
        return np.clip(1 - precision * variance, 0, 1)


def _scale_map(spec: Spec, learned: list[int]) -> tuple[Array, Array]:
    """Return (a, B) with log(all scales) = a + θB."""
    offset, spread = np.zeros(len(spec.scales)), np.eye(len(spec.scales))[learned]
    for i, scale in enumerate(spec.scales):
        if scale.prior is None:
            offset[i], spread[:, i] = offset[0] + np.log(scale.ratio), spread[:, 0]
        elif not scale.is_learned:
            offset[i] = np.log(scale.prior.value)
    return offset, spread


def _diagonalise(columns: Array, precision: Array, noise: float) -> tuple[Array, Array]:
    """Return U that makes UᵀXᵀXU and Uᵀdiag(precision)U diagonal, and the latter's diagonal."""
    gram, size = columns.T @ columns, len(precision)
    norms = np.sqrt(np.diag(gram))
    if (np.abs(gram - np.diag(np.diag(gram))) <= 1e-14 * np.outer(norms, norms)).all():
        return np.eye(size), precision
    whitening = invert(triangular_factor(np.vstack([columns / noise, np.diag(np.sqrt(precision))])))
    _, strengths, rotation = np.linalg.svd(np.sqrt(precision)[:, None] * whitening)
    strengths[np.count_nonzero(precision) :] = 0
    return whitening @ rotation.T, strengths**2
