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
from bayesfound.model.hyperparameters import Scale, level_root, prior_sd, shown_moments
from bayesfound.model.latent_model import Spec
from bayesfound.priors.joint import Correlated
from bayesfound.priors.scalar import DEFAULT_WIDTH, Prior
from bayesfound.terms.base import Sparsity

_STATIC = {"static": True}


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
    """A scale or coefficient with a prior of its own."""

    name: str = field(metadata=_STATIC)
    build: Any
    unit: float
    hint: tuple[float, float]

    @classmethod
    def of(cls, name: str, prior: Prior, typical: float) -> _Single:
        finite_ends = sum(map(math.isfinite, prior.bounds))
        hint = [(0.0, float(typical)), (math.log(typical), 1.0), (0.0, 1.0)][finite_ends]
        return cls(name, prior.build, float(prior.unit), hint)

    def sample(self, scales: list[AnyArray]) -> AnyArray:
        return numpyro.sample(self.name, InDataUnits(self.build(), self.unit, self.hint))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Settled:
    """A scale that is `value`·(the first scale)^`power`. One that λ gives has no site."""

    name: str | None = field(metadata=_STATIC)
    power: float = field(metadata=_STATIC)
    value: float

    def sample(self, scales: list[AnyArray]) -> AnyArray:
        value = self.value * scales[0] ** self.power if self.power else jnp.asarray(self.value)
        return numpyro.deterministic(self.name, value) if self.name else value


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Plain:
    """Unpenalised coordinates that share the default prior, or a flat one."""

    name: str = field(metadata=_STATIC)
    count: int = field(metadata=_STATIC)
    is_flat: bool = field(metadata=_STATIC)
    spread: float

    def sample(self, scales: list[AnyArray]) -> AnyArray:
        normal = dist.Normal(0.0, DEFAULT_WIDTH).expand([self.count]).to_event(1)
        flat = dist.ImproperUniform(constraints.real, (), (self.count,))
        return self.spread * numpyro.sample(self.name, flat if self.is_flat else normal)


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Penalised:
    """A `Shrunk` block."""

    label: str = field(metadata=_STATIC)
    start: int = field(metadata=_STATIC)
    scales: tuple[int, ...] = field(metadata=_STATIC)
    sparsity: Sparsity | None = field(metadata=_STATIC)
    weights: AnyArray
    resolution: AnyArray

    def sample(self, scales: list[AnyArray]) -> tuple[AnyArray, AnyArray]:
        """Return its coordinates, and their local scales if they have any."""
        local = jnp.zeros(0)
        if self.sparsity:
            prior = self.sparsity.local_prior().expand(self.resolution.shape).to_event(1)
            local = numpyro.sample(f"local[{self.label}]", prior)
        sd = prior_sd(self.weights, self.sparsity, [scales[i] for i in self.scales], local)
        return sd * _standard(self.label, sd * self.resolution), local


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class _Effects:
    """A `Pooled` term. `shown` names the sites of its scales that differ in the data's terms."""

    label: str = field(metadata=_STATIC)
    run: Correlated = field(metadata=_STATIC)
    is_correlated: bool = field(metadata=_STATIC)
    shown: tuple[str | None, ...] = field(metadata=_STATIC)
    to_data: AnyArray
    resolution: AnyArray  # (effects, levels)

    def sample(self, scales: list[AnyArray]) -> AnyArray:
        root = level_root(self.run, self.is_correlated, scales)
        effects = root @ _standard(self.label, jnp.diag(root)[:, None] * self.resolution)
        numpyro.deterministic(f"effects[{self.label}]", effects.T @ self.to_data.T)
        for name, value in zip(self.shown, shown_moments(self.to_data, root), strict=False):
            if name:
                numpyro.deterministic(name, value)
        return effects.ravel()


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Sites:
    """Every site but the response. `unpenalised` is keyed by place in the latent vector."""

    scales: list[_Single | _Settled]
    unpenalised: dict[int, _Plain | _Single]
    penalised: list[_Penalised]
    effects: list[_Effects]
    coef_map: tuple[AnyArray, AnyArray]

    @classmethod
    def of(cls, spec: Spec) -> Sites:
        unpenalised: dict[int, _Plain | _Single] = {
            span.start: _Plain(name, span.stop - span.start, is_flat, spec.spreads[span.start])
            for name, span, is_flat in _standardised_runs(spec)
        }
        for j in spec.coordinates("given"):
            name, prior = f"coef[{spec.unpenalised[j].name}]", spec.unpenalised[j].prior
            unpenalised[j] = _Single.of(name, prior, spec.typical_coefficient(j))
        penalised = [
            _Penalised(
                block.label,
                block.latent.start,
                block.scales,
                block.sparsity,
                block.weights,
                _resolution(spec, block.latent),
            )
            for block in spec.shrunk
        ]
        effects = [
            _Effects(
                term.label,
                term.run,
                term.is_correlated,
                tuple(None if s.shown == s.name else s.shown for s in spec.scales[term.scales]),
                term.to_data,
                _resolution(spec, term.run.latent).reshape(term.run.effects, -1),
            )
            for term in spec.pooled
        ]
        scales = [_scale_site(scale, spec.family.noise_power) for scale in spec.scales]
        return cls(scales, unpenalised, penalised, effects, spec.coef_map)

    @property
    def sampled(self) -> list[str]:
        """The names of the sites that are not deterministic."""
        singles = (each for each in self.scales if isinstance(each, _Single))
        return [
            *(each.name for each in [*singles, *self.unpenalised.values()]),
            *(f"local[{block.label}]" for block in self.penalised if block.sparsity),
            *(f"z[{block.label}]" for block in self.penalised),
            *(f"z[{term.label}]" for term in self.effects),
        ]

    def __call__(self) -> tuple[AnyArray, AnyArray, AnyArray]:
        """Sample them. Returns the latent vector, the scales and the local scales."""
        scales: list[AnyArray] = []
        for scale in self.scales:
            scales.append(scale.sample(scales))
        runs, local = {j: site.sample(scales) for j, site in self.unpenalised.items()}, []
        for block in self.penalised:
            runs[block.start], own = block.sample(scales)
            local.append(own)
        runs |= {term.run.start: term.sample(scales) for term in self.effects}
        latent, (base, matrix) = _joined([runs[j] for j in sorted(runs)]), self.coef_map
        numpyro.deterministic("coef", base + matrix @ latent[: matrix.shape[1]])
        return latent, _joined(scales), _joined(local)


def site_values(spec: Spec, latent: Array, scales: Array, local: Array) -> dict[str, Array]:
    """Invert `Sites`: return their values for draws with any leading axes."""
    by_scale, sites = np.moveaxis(scales, -1, 0), {}
    for scale, value, shown in zip(spec.scales, by_scale, spec.shown_scales(by_scale), strict=True):
        if scale.prior:
            sites[scale.shown], sites[scale.name] = shown, value
    sites["coef"] = spec.coef(latent)
    for name, span, _ in _standardised_runs(spec):
        sites[name] = latent[..., span] / spec.spreads[span]
    for j in spec.coordinates("given"):
        sites[f"coef[{spec.unpenalised[j].name}]"] = latent[..., j]
    for block in spec.shrunk:
        own = None
        if block.sparsity:
            own, local = np.split(local, [block.weights.shape[1]], axis=-1)
            sites[f"local[{block.label}]"] = own
        sd = block.sd(by_scale[..., None], own)
        stretch = _stretch(sd * _resolution(spec, block.latent))
        sites[f"z[{block.label}]"] = latent[..., block.latent] / sd * stretch
    for term in spec.pooled:
        root, run = np.moveaxis(term.root(by_scale), (0, 1), (-2, -1)), term.run
        effects = latent[..., run.latent].reshape(*latent.shape[:-1], run.effects, -1)
        resolution = _resolution(spec, run.latent).reshape(run.effects, -1)
        stretch = _stretch(np.einsum("...ii->...i", root)[..., None] * resolution)
        sites[f"z[{term.label}]"] = np.linalg.inv(root) @ effects * stretch
        sites[f"effects[{term.label}]"] = (term.to_data @ effects).swapaxes(-1, -2)
    return sites


def _joined(parts: list[AnyArray]) -> AnyArray:
    return jnp.hstack([jnp.zeros(0), *parts])


def _scale_site(scale: Scale, noise_power: float) -> _Single | _Settled:
    if scale.prior is None:
        return _Settled(None, scale.power * noise_power, float(scale.at(scale.lam, 1.0)))
    if scale.is_learned:
        return _Single.of(scale.name, scale.prior, scale.typical)
    return _Settled(scale.name, 0, float(scale.prior.value))


def _standardised_runs(spec: Spec) -> Iterator[tuple[str, slice, bool]]:
    """Yield each site of unpenalised coordinates, its run, and whether it is flat."""
    learned = {block.latent.start for block in spec.shrunk}
    for predictor, layout, run in spec.parts:
        for kind in ("default", "flat"):
            own = [run.start + j for j in layout.coordinates(kind)]
            if own and own[0] not in learned:
                yield f"z[{predictor.named(kind)}]", slice(own[0], own[-1] + 1), kind == "flat"


def _standard(label: str, signal: AnyArray) -> AnyArray:
    """Sample standard normals whose posterior sd is about 1/√(1 + signal²).

    The site is scaled by that, so it is centred where the data decide and non-centred where the
    prior does, and neither end makes a funnel. The posterior is the same for any scaling.
    """
    stretch = _stretch(signal)
    prior = dist.Normal(0.0, stretch, validate_args=False).to_event(stretch.ndim)
    return numpyro.sample(f"z[{label}]", prior) / stretch


def _stretch(signal: AnyArray) -> AnyArray:
    return (1 + signal**2) ** 0.5


def _resolution(spec: Spec, run: slice) -> Array:
    """Return roughly 1/sd of some coordinates under the likelihood alone."""
    predictor, family = spec.predictors[0], spec.family
    if family.link == "identity":
        noise = max(
            spec.rough_noise / predictor.spread, 1e-3 * predictor.factor[0, 0] / spec.count**0.5
        )
    else:
        noise = family.rough_noise(predictor.centre)
    return np.sqrt(spec.information[run]) / spec.spreads[run] / noise
