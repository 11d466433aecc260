"""The uncertainty of any function of a mode's parameters."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from bayesfound.base.arrays import Array
from bayesfound.inference.map import WIDEST_SD, Mode, correlation_root
from bayesfound.linalg.arrowhead import Covariance
from bayesfound.results.estimands.curves import DELTA_STEP, Curves
from bayesfound.results.fits.evaluator import Evaluator, Form
from bayesfound.results.fits.mode_intervals import Noise, free_sds
from bayesfound.results.prediction.mixture import Mixture
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import RowBlock

_MOST_ROOTED = 1000  # Group effects. With more, draws are far cheaper than a root.
_FIXED_SCALES = (
    "A mode's intervals take the sds of groups and series as known, and so are too short if there "
    "are few. Those of sample() allow for them."
)


@dataclass(frozen=True, eq=False)
class DeltaMethod:
    """An sd comes from small steps along a root of the covariance, and an interval from draws.

    The hyperparameters are independent of the coefficients, but for σ, which scales them, and
    for those of a family that is not orthogonal.
    """

    mode: Mode
    values: Array  # The hyperparameters.
    covariance: Covariance
    freedom: float  # NaN if the fit has no intervals.
    noise: Noise | None
    draws: Callable[[], Mixture]
    chains: int

    def curves(self, evaluate: Callable[[Evaluator], Array], form: Form, seed: int) -> Curves:
        """The scales are held, and so are the family's parameters unless the `form` reads them."""
        model, step = self.mode.model, 1.0 if form.is_linear else DELTA_STEP
        latent, hyperparameters, count = self.mode.latent[None], self.values[None], 0
        if not np.isnan(self.freedom):
            steps, drawn = step * self._latent_root(form).T, self.draws().latent
            stepped, held = (np.tile(self.values, (len(x), 1)) for x in (steps, drawn))
            if (form.reads_parameters or self._coupled) and len(steps):
                stepped = np.vstack([stepped, self._family_steps(step)])
                steps = np.vstack([steps, step * self._shifts.T])
            held = self.family_draws if form.reads_parameters else held
            latent, count = np.vstack([latent, latent + steps, drawn]), len(steps)
            hyperparameters = np.vstack([hyperparameters, stepped, held])
        is_drawn = np.arange(len(latent)) > count
        found = evaluate(Evaluator(model, latent.T, hyperparameters.T, is_drawn, seed))
        estimate, moved, draws = np.split(found, [1, 1 + count], axis=2)
        return replace(
            self._curves(estimate[..., 0], (moved - estimate) / step, draws, form.is_linear),
            by_median=form.lacks_moments,
            is_exponential=form.is_exponential,
            notes=(_FIXED_SCALES,) * bool(model.indexed and draws.size),
        )

    def parameters(self, summary: Array, shown: list[int], places: list[int]) -> Curves:
        """Return some rows of a `summary`, which has the coefficients and these hyperparameters."""
        model, (estimate, sd) = self.mode.model, summary[places].T[:2]
        roots = draws = np.zeros((len(places), 0))
        if not np.isnan(self.freedom):
            steps = DELTA_STEP * np.eye(len(self.values))
            with np.errstate(invalid="ignore"):
                slopes = (self._shown(steps) - self._shown(-steps)).T / (2 * DELTA_STEP)
            root = model.coef.affine_map[1] @ self.covariance.shared[: model.latent.width]
            # The family's parameters share the last columns, if they are coupled.
            start = root.shape[1] - self._coupled
            roots = np.vstack(
                [
                    np.pad(
                        np.vstack([root, self.threshold_root]),
                        [(0, 0), (0, len(slopes) - self._coupled)],
                    ),
                    np.pad(slopes[shown], [(0, 0), (start, 0)]),
                ]
            )[places]
            own = self.draws()
            cuts = model.thresholds(own.latent, own.hyperparameters)
            draws = np.hstack(
                [model.coef(own.latent), cuts, self._shown(self._normals)[:, shown]]
            ).T[places]
            roots[np.isnan(sd)] = draws[np.isnan(sd)] = np.nan
        return self._curves(
            estimate[None], roots[None], draws[None], max(places) < len(summary) - len(shown)
        )

    def predict(self, block: RowBlock, quantity: Quantity, prob: float) -> Array:
        """The interval is η's, widened to stand for the other parameters too, and mapped back."""
        columns, extra = block.given(self.values)
        eta, covariances = (
            columns.predictors(self.mode.latent),
            columns.covariances(self._held),
        )

        def value(predictors: Array, values: Array = self.values) -> Array:
            return quantity.at(values, block.table).of(predictors)[0]

        if np.isnan(self.freedom):
            return np.pad(
                value(eta)[None, :, None], [(0, 0), (0, 0), (0, 3)], constant_values=np.nan
            )
        # A count's quantile moves in steps, so its differences must be wide.
        step, unit = 1.0 if quantity.is_stepped else DELTA_STEP, np.eye(len(eta))[..., None]
        sds = np.sqrt(np.maximum(np.einsum("kki->ki", covariances), 0) + extra)
        along = np.array([value(eta + step * x) - value(eta - step * x) for x in unit * sds])
        shifts = np.moveaxis(step * columns.times(self._shifts), 2, 0)
        moves = zip(shifts, self._family_steps(step), self._family_steps(-step), strict=True)
        others = [value(eta + shift, up) - value(eta - shift, down) for shift, up, down in moves]
        with np.errstate(all="ignore"):
            correlations = np.where(unit, 1, np.nan_to_num(covariances / (sds * sds[:, None])))
            variance = np.einsum("ki,kli,li->i", along, correlations, along)
            spread = np.sqrt(variance + np.square(others).sum(axis=0))
            widening = np.where(along[0] != 0, spread / abs(along[0]), 1)
        reach = special.stdtrit(self.freedom, (1 + prob) / 2) * widening * unit[0] * sds
        bounds = np.sort([value(eta - reach), value(eta + reach)], axis=0)
        return np.column_stack([value(eta), spread / (2 * step), *bounds])[None]

    @cached_property
    def family_draws(self) -> Array:
        """The hyperparameters in each draw, with the family's drawn and the scales held."""
        return self._with_family(self._normals)

    @property
    def threshold_root(self) -> Array:
        """Of the covariance of the family's thresholds, with the latent root's columns."""
        model, steps = self.mode.model, DELTA_STEP * self.covariance.shared.T
        values = np.tile(self.values, (len(steps), 1))
        if self._coupled:
            values[-self._coupled :] = self._family_steps(DELTA_STEP)
        moved = model.thresholds(self.mode.latent + steps, values)
        return (moved - model.thresholds(self.mode.latent, self.values)).T / DELTA_STEP

    @property
    def _coupled(self) -> int:
        """How many of the latent root's last columns move the family's parameters too."""
        return 0 if self.mode.coupling is None else len(self.mode.coupling)

    @cached_property
    def _held(self) -> Covariance:
        """The latent covariance with the family's parameters held."""
        shared = self.covariance.shared
        return replace(self.covariance, shared=shared[:, : shared.shape[1] - self._coupled])

    @cached_property
    def _shifts(self) -> Array:
        """How the latent vector moves with each of `_family_steps`."""
        if self._coupled:
            return self.covariance.shared[:, -self._coupled :]
        return np.zeros((len(self.mode.latent), len(self.mode.model.family.free)))

    def _curves(self, estimate: Array, roots: Array, draws: Array, is_linear: bool) -> Curves:
        return Curves(
            estimate, roots, draws, self.freedom, is_linear, is_mode=True, chains=self.chains
        )

    def _latent_root(self, form: Form) -> Array:
        """Return a root of the latent covariance, or no columns if only draws will do."""
        shared, count = self._held.shared, self.covariance.count * form.has_groups
        if form.needs_draws or count > _MOST_ROOTED:
            return shared[:, :0]
        if not count:
            return shared
        own = self._held.root_times(np.zeros((count, shared.shape[1])), np.eye(count))
        return np.hstack([shared, own.T])

    @cached_property
    def _centre(self) -> Array:
        """The hyperparameters' logs or atanhs, as `jointly_shown`."""
        model = self.mode.model
        return model.supports.unconstrained(model.jointly_shown(self.values))

    @cached_property
    def _root(self) -> Array:
        """Of their covariance. It is lower triangular, so the family's own come first."""
        # Groups' sds trade off against σ, which its chi-squared distribution leaves out.
        sd = np.nan_to_num(free_sds(self.mode, None if self.mode.model.groups else self.noise))
        known = self.mode.correlation
        return np.diag(sd) if known is None else sd[:, None] * correlation_root(known)

    @cached_property
    def _normals(self) -> Array:
        """Least squares has drawn its σ already, along with the coefficients."""
        drawn = self.draws().hyperparameters
        normals = np.random.default_rng(1).standard_normal(drawn.shape)
        if self.noise and np.isfinite(self.freedom):
            normals[:, 0] = np.log(drawn[:, 0] / self.values[0]) * np.sqrt(2 * self.freedom)
        if self.mode.coupling is not None:  # So have the families whose parameters are coupled.
            own = slice(self._coupled)
            free = self.mode.model.family.supports.unconstrained(drawn[:, own]) - self._centre[own]
            is_moved = np.diag(self.mode.coupling) > 0
            root = self.mode.coupling[np.ix_(is_moved, is_moved)]
            normals[:, np.flatnonzero(is_moved)] = np.linalg.solve(root, free[:, is_moved].T).T
        return normals

    def _shown(self, normals: Array) -> Array:
        model = self.mode.model
        return model.singly_shown(model.supports.constrained(self._centre + normals @ self._root.T))

    def _with_family(self, normals: Array) -> Array:
        family = self.mode.model.family
        own, values = slice(len(family.free)), np.tile(self.values, (len(normals), 1))
        root = self._root[own, own]
        # Where the likelihood levels off, as toward a Poisson, a normal in the log runs wild.
        root = root / np.maximum(1, np.linalg.norm(root, axis=1, keepdims=True) / WIDEST_SD)
        values[:, own] = family.supports.constrained(self._centre[own] + normals[:, own] @ root.T)
        return values

    def _family_steps(self, size: float) -> Array:
        return self._with_family(size * np.eye(len(self.mode.model.family.free)))
