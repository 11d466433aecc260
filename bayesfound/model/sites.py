"""The program's parameters: their NumPyro sites, and the latent vector that those make.

`Sites` is a pytree whose leaves are all the numbers that depend on the data. So code that was
compiled for one data set serves every other of the same shape.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

from bayesfound.base.arrays import AnyArray, Array
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.runs import IndexedRun, PenalisedRun, prior_sds
from bayesfound.priors.gaussian import GaussianPrior
from bayesfound.priors.hyperparameters import Hyperparameter
from bayesfound.priors.scalar import DEFAULT_WIDTH, Prior
from bayesfound.terms.base import Sparsity

_STATIC = {"static": True}
_LEAST_NOISE = 1e-3  # Of the response's sd, in scaling the sites.


class _Hinted(constraints.Constraint):
    """A support whose unconstrained coordinate is centred and scaled, so samplers start near."""

    def __init__(self, base_constraint: Any, centre: float, step: float) -> None:
        self.base_constraint, self.centre, self.step = base_constraint, centre, step

    def __call__(self, value: AnyArray) -> AnyArray:
        return self.base_constraint(value)

    def feasible_like(self, prototype: AnyArray) -> AnyArray:
        return self.base_constraint.feasible_like(prototype)

    def tree_flatten(self) -> tuple[Any, Any]:
        names = "base_constraint", "centre", "step"
        return (self.base_constraint, self.centre, self.step), (names, {})


@transforms.biject_to.register(_Hinted)
def _to_hinted(support: _Hinted) -> transforms.Transform:
    shift = transforms.AffineTransform(support.centre, support.step)
    return transforms.ComposeTransform([shift, transforms.biject_to(support.base_constraint)])


class InDataUnits(dist.Distribution):
    """`unit` times `base`. `hint` is the centre and step of its unconstrained coordinate."""

    pytree_data_fields = ("base", "unit", "_support")

    def __init__(self, base: dist.Distribution, unit: float, hint: tuple[float, float]) -> None:
        self.base, self.unit, self._support = base, unit, _Hinted(base.support, *hint)
        super().__init__(validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> AnyArray:
        return self.unit * self.base.sample(key, sample_shape)

    def log_prob(self, value: AnyArray, intermediates: Any = None) -> AnyArray:
        return self.base.log_prob(value / self.unit) - jnp.log(self.unit)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Single:
    """A hyperparameter or coefficient with a prior of its own."""

    name: str = field(metadata=_STATIC)
    build: Any
    unit: float
    hint: tuple[float, float]

    @classmethod
    def of(cls, name: str, prior: Prior, typical: float) -> _Single:
        finite_ends = sum(map(math.isfinite, prior.bounds))
        hint = (math.log(typical), 1.0) if finite_ends == 1 else (0.0, float(typical))
        hint = (0.0, 1.0) if finite_ends == 2 else hint
        return cls(name, prior.build, float(prior.unit), hint)

    def sample(self, hyperparameters: list[AnyArray]) -> AnyArray:
        return numpyro.sample(self.name, InDataUnits(self.build(), self.unit, self.hint))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Fixed:
    """A hyperparameter that is `value`·(the first one)^`power`. One that λ gives has no site."""

    name: str | None = field(metadata=_STATIC)
    power: float = field(metadata=_STATIC)
    value: float

    def sample(self, hyperparameters: list[AnyArray]) -> AnyArray:
        value = (
            self.value * hyperparameters[0] ** self.power if self.power else jnp.asarray(self.value)
        )
        return numpyro.deterministic(self.name, value) if self.name else value


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Plain:
    """Unpenalised coordinates that share the default prior, or a flat one."""

    name: str = field(metadata=_STATIC)
    count: int = field(metadata=_STATIC)
    is_flat: bool = field(metadata=_STATIC)
    spread: float

    def sample(self, hyperparameters: list[AnyArray]) -> AnyArray:
        normal = dist.Normal(0.0, DEFAULT_WIDTH).expand([self.count]).to_event(1)
        flat = dist.ImproperUniform(constraints.real, (), (self.count,))
        return self.spread * numpyro.sample(self.name, flat if self.is_flat else normal)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Latent:
    """A run of the latent vector with a Gaussian prior, given its local scales if it has any.

    Its site holds standard normals whose posterior sd is about 1/`_stretch`, scaled by that. So it
    is centred where the data decide and non-centred where the prior does, and neither end makes a
    funnel. The posterior is the same for any scaling.
    """

    label: str = field(metadata=_STATIC)
    start: int = field(metadata=_STATIC)
    hyperparameters: tuple[int, ...] = field(metadata=_STATIC)
    # The sites of the hyperparameters that differ in the data's own terms.
    shown: tuple[str | None, ...] = field(metadata=_STATIC)
    sparsity: Sparsity | None = field(metadata=_STATIC)
    prior: GaussianPrior
    resolution: AnyArray
    to_data: AnyArray  # None unless its effects have a site of their own.

    @classmethod
    def of(
        cls,
        model: LatentModel,
        run: PenalisedRun | IndexedRun,
        sparsity: Any,
        to_data: Array | None,
    ) -> _Latent:
        own = (model.hyperparameters[i] for i in run.hyperparameters)
        shown = tuple(None if each.shown == each.name else each.shown for each in own)
        place, resolution = run.latent.start, _resolution(model, run.latent)
        return cls(
            run.label, place, run.hyperparameters, shown, sparsity, run.prior, resolution, to_data
        )

    def sample(self, hyperparameters: list[AnyArray]) -> tuple[AnyArray, AnyArray]:
        """Return its coordinates, and their local scales."""
        local, values = jnp.zeros(0), jnp.stack([hyperparameters[i] for i in self.hyperparameters])
        if self.sparsity:
            prior = self.sparsity.local_prior().expand(self.resolution.shape).to_event(1)
            local = numpyro.sample(f"local[{self.label}]", prior)
        sds = prior_sds(self.prior, self.sparsity, values, local)
        stretch = _stretch(sds * self.resolution).reshape(self.prior.shape)
        normal = dist.Normal(0.0, stretch, validate_args=False).to_event(stretch.ndim)
        normals = (numpyro.sample(f"z[{self.label}]", normal) / stretch).ravel()
        latent = sds * normals if self.sparsity else self.prior.colour(values, normals)
        if self.to_data is not None:
            effects = self.to_data @ latent.reshape(self.prior.shape)
            numpyro.deterministic(f"effects[{self.label}]", effects.T)
        for name, value in zip(self.shown, self.prior.shown(values), strict=True):
            if name:
                numpyro.deterministic(name, value)
        return latent, local

    def inverse(self, latent: Array, hyperparameters: Array, local: Array) -> Array:
        """Return the value of its site of standard normals."""
        values = hyperparameters[..., list(self.hyperparameters)]
        sds = prior_sds(self.prior, self.sparsity, values, local)
        own = latent[..., self.start : self.start + len(self.resolution)]
        normals = own / sds if self.sparsity else self.prior.whiten(values, own)
        normals *= _stretch(sds * self.resolution)
        return normals.reshape(*latent.shape[:-1], *self.prior.shape)


def _latent_sites(model: LatentModel) -> list[_Latent]:
    dense = [_Latent.of(model, each, each.sparsity, None) for each in model.penalised]
    return dense + [_Latent.of(model, each, None, each.term.to_data) for each in model.indexed]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sites:
    """Every site but the response. `unpenalised` is keyed by place in the latent vector."""

    hyperparameters: list[_Single | _Fixed]
    unpenalised: dict[int, _Plain | _Single]
    penalised: list[_Latent]
    coef_map: tuple[AnyArray, AnyArray]

    @classmethod
    def of(cls, model: LatentModel) -> Sites:
        unpenalised: dict[int, _Plain | _Single] = {
            span.start: _Plain(
                name, span.stop - span.start, is_flat, model.latent.spreads[span.start]
            )
            for name, span, is_flat in _standardised_runs(model)
        }
        for j in model.latent.with_prior("given"):
            name, prior = (
                f"coef[{model.latent.unpenalised[j].name}]",
                model.latent.unpenalised[j].prior,
            )
            unpenalised[j] = _Single.of(name, prior, model.typical_coefficient(j))
        hyperparameters = [
            _hyperparameter_site(hyper, model.family.noise_power) for hyper in model.hyperparameters
        ]
        return cls(hyperparameters, unpenalised, _latent_sites(model), model.coef.affine_map)

    @property
    def sampled(self) -> list[str]:
        """The names of the sites that are not deterministic."""
        singles = (each for each in self.hyperparameters if isinstance(each, _Single))
        return [
            *(each.name for each in [*singles, *self.unpenalised.values()]),
            *(f"local[{block.label}]" for block in self.penalised if block.sparsity),
            *(f"z[{block.label}]" for block in self.penalised),
        ]

    def __call__(self) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Sample them. Returns the latent vector, the hyperparameters and the local scales."""
        hyperparameters: list[AnyArray] = []
        for hyper in self.hyperparameters:
            hyperparameters.append(hyper.sample(hyperparameters))
        runs, local = {j: site.sample(hyperparameters) for j, site in self.unpenalised.items()}, []
        for block in self.penalised:
            runs[block.start], own = block.sample(hyperparameters)
            local.append(own)
        latent, (base, matrix) = _joined([runs[j] for j in sorted(runs)]), self.coef_map
        numpyro.deterministic("coef", base + matrix @ latent[: matrix.shape[1]])
        return latent, _joined(hyperparameters), _joined(local)


def site_values(
    model: LatentModel, latent: Array, hyperparameters: Array, local: Array
) -> dict[str, Array]:
    """Invert `Sites`: return their values for draws with any leading axes."""
    shown, sites = model.shown(hyperparameters), {}
    for i, hyper in enumerate(model.hyperparameters):
        if hyper.prior:
            sites[hyper.shown], sites[hyper.name] = shown[..., i], hyperparameters[..., i]
    sites["coef"] = model.coef(latent)
    if model.family.threshold_names:
        sites["cut"] = model.thresholds(latent, hyperparameters)
    for name, span, _ in _standardised_runs(model):
        sites[name] = latent[..., span] / model.latent.spreads[span]
    for j in model.latent.with_prior("given"):
        sites[f"coef[{model.latent.unpenalised[j].name}]"] = latent[..., j]
    for run in _latent_sites(model):
        own, local = np.split(local, [len(run.resolution) * bool(run.sparsity)], axis=-1)
        sites |= {f"local[{run.label}]": own} if run.sparsity else {}
        sites[f"z[{run.label}]"] = run.inverse(latent, hyperparameters, own)
    for each in model.indexed:
        sites[f"effects[{each.label}]"] = each.shown(latent).mT
    return sites


def _joined(parts: list[AnyArray]) -> AnyArray:
    return jnp.hstack([jnp.zeros(0), *parts])


def _hyperparameter_site(hyper: Hyperparameter, noise_power: float) -> _Single | _Fixed:
    if hyper.prior is None:
        return _Fixed(None, hyper.power * noise_power, float(hyper.at(hyper.lam, 1.0)))
    if hyper.is_learned:
        return _Single.of(hyper.name, hyper.prior, hyper.typical)
    return _Fixed(hyper.name, 0, float(hyper.prior.value))


def _standardised_runs(model: LatentModel) -> Iterator[tuple[str, slice, bool]]:
    """Yield each site of unpenalised coordinates, its run, and whether it is flat."""
    learned = {block.latent.start for block in model.penalised}
    for predictor, layout, run in model.parts:
        for kind in ("default", "flat"):
            own = [run.start + j for j in layout.coordinates(kind)]
            if own and own[0] not in learned:
                yield f"z[{predictor.named(kind)}]", slice(own[0], own[-1] + 1), kind == "flat"


def _stretch(signal: AnyArray) -> AnyArray:
    return (1 + signal**2) ** 0.5


def _resolution(model: LatentModel, run: slice) -> Array:
    """Return roughly 1/sd of some coordinates under the likelihood alone."""
    predictor, family = model.predictors[0], model.family
    if family.is_additive:
        noise = max(
            model.least_squares.rough_noise / predictor.spread,
            _LEAST_NOISE * predictor.factor[0, 0] / model.count**0.5,
        )
    else:
        noise = family.rough_noise(predictor.centre)
    return np.sqrt(model.information[run]) / model.latent.spreads[run] / noise
