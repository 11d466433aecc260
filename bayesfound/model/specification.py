"""Giving every parameter its name, its prior and its place: from designs to a `Spec`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpyro.distributions import LogNormal

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.table import Table
from bayesfound.families.base import Family
from bayesfound.model.assembly import Assembled
from bayesfound.model.design import INTERCEPT
from bayesfound.model.hyperparameters import Flexible, Pooled, Scale, Shrunk, pairs
from bayesfound.model.latent_model import Spec
from bayesfound.model.layout import Layout, Penalised
from bayesfound.model.predictor import Predictor, learn_predictors
from bayesfound.priors.joint import Correlated
from bayesfound.priors.scalar import Prior, PriorChoices, default_prior, half_t
from bayesfound.terms.base import Term
from bayesfound.terms.dictionary import Nonlinear, Radial
from bayesfound.terms.groups import Grouping


def build_spec(assembled: Assembled, priors: object) -> Spec:
    response, rows = assembled.response, assembled.rows
    count = response.count(rows)
    predictors, noise = learn_predictors(assembled, count)
    choices = PriorChoices(priors, _prior_names(predictors, response.family))
    views = [choices.spelled(predictor.spellings) for predictor in predictors]
    layouts = [_lay_out(*pair) for pair in zip(predictors, views, strict=True)]
    if count < len(rows) and count <= len(layouts[0].order) + 1:
        raise BayesfoundError(
            f"The frequency weights add up to only {count:g} observations. If they are relative "
            "weights, pass them as var_weights."
        )

    scales = list(_family_scales(response.family, choices, noise))
    shrunk, pooled, flexible, start = [], [], [], 0
    widths: dict[Term, int] = {}  # The classes of a categorical response share them.
    starts = _group_starts(predictors, sum(layout.size for layout in layouts))
    for k, (predictor, layout, view) in enumerate(zip(predictors, layouts, views, strict=True)):
        for block in layout.penalised:
            own = list(_block_scales(predictor, block, view, count))
            latent = slice(start + block.latent.start, start + block.latent.stop)
            indices = tuple(range(len(scales), len(scales) + len(own)))
            label = predictor.named(block.label)
            shrunk.append(Shrunk(label, latent, indices, block.weights, block.sparsity))
            scales += own
            shaped = next((t for t in predictor.design.terms if t.label == block.term), None)
            if isinstance(shaped, Radial) and shaped.typical and shaped not in widths:
                widths[shaped] = len(scales)
                scales.append(_width_scale(predictor, shaped, shaped.typical, choices))
            if isinstance(shaped, Nonlinear) or (isinstance(shaped, Radial) and shaped.typical):
                rotation = layout.rotation(block.term)
                flexible.append(Flexible(label, shaped, k, latent, rotation, widths.get(shaped)))
        start += layout.size
        for term in predictor.design.groups:
            own, centres = _group_scales(predictor, term, view, assembled)
            run = Correlated(starts[k, term.label], len(term.effects), len(term.cells), len(scales))
            pooled.append(Pooled(predictor.named(term.label), term, k, run, centres))
            scales += own

    spec = Spec(
        tuple(design.formula for design in assembled.designs),
        response,
        rows,
        tuple(predictors),
        tuple(layouts),
        tuple(scales),
        tuple(shrunk),
        tuple(pooled),
        {
            predictor.named(penalty.label): penalty.lam if penalty.is_plain else np.nan
            for predictor in predictors
            for _, block in predictor.blocks
            for penalty in block.penalties
            if block.sparsity is None or block.sparsity.slope
        },
        count,
        (*assembled.notes, *_design_notes(predictors, layouts)),
        tuple(flexible),
    )
    if spec.pooled:
        remedy = "Only the factor with the most groups is exempt; merge the groups of the others."
        limits.check_columns(spec.dense_size, "The model, with its group effects,", remedy)
        remedy = "Use fewer groups or smaller terms."
        limits.check_array(spec.size * spec.dense_size, "The groups' cross-products", remedy)
    return spec


def _lay_out(predictor: Predictor, choices: PriorChoices) -> Layout:
    for term, block in predictor.blocks:
        for penalty in block.penalties:
            names = f"tau[{penalty.label}]", penalty.label, term.label
            if penalty.lam is not None and choices.names(*names):
                raise BayesfoundError(
                    f"{penalty.label} has both lam and a prior, and lam is its prior. Give one."
                )
    layout, design = predictor.lay_out(choices), predictor.design
    if not (layout.unpenalised or layout.penalised or design.offsets or design.groups):
        raise BayesfoundError(f"The formula {design.formula!r} has no terms. Add one, such as 1.")
    return layout


def _family_scales(family: Family, choices: PriorChoices, noise: float) -> Iterator[Scale]:
    for parameter in family.free:
        default = parameter.prior or half_t(noise)
        prior = choices.for_scale(default, parameter.name)
        levels_off = not prior.is_proper and parameter.limit < np.inf
        yield Scale(
            parameter.name,
            default if levels_off else prior,
            parameter.typical if parameter.prior else noise,
            limit=parameter.limit,
            is_flat_at_mode=levels_off,
        )


def _scale(predictor: Predictor, kind: str, label: str, prior: Prior | None, size: float) -> Scale:
    label = predictor.named(label)
    return Scale(f"{kind}[{label}]", prior, size, kind, label)


def _block_scales(
    predictor: Predictor, block: Penalised, choices: PriorChoices, observations: float
) -> Iterator[Scale]:
    defaults = {"tau": half_t(predictor.spread)}
    if block.sparsity:
        defaults = dict(block.sparsity.defaults(predictor.spread, block.rank, observations))
    default = defaults.pop("tau")
    typical = min(predictor.spread, default.unit)
    for (label, lam), gain in zip(block.lams.items(), block.gains, strict=True):
        prior = choices.for_scale(default, f"tau[{label}]", label, block.term)
        scale = _scale(predictor, "tau", label, prior if lam is None else None, typical)
        yield replace(scale, gain=gain, power=block.power, lam=lam)
    for kind, default in defaults.items():
        name = f"{kind}[{block.label}]"
        prior = choices.for_scale(default, name, block.term) if choices.names(name) else default
        yield _scale(predictor, kind, block.label, prior, default.unit)


def _width_label(predictor: Predictor, term: Radial) -> str:
    return term.label if predictor.label is not None else predictor.named(term.label)


def _width_scale(
    predictor: Predictor, term: Radial, typical: float, choices: PriorChoices
) -> Scale:
    """The likelihood levels off at both ends of a width, so only `map()` can take it as flat."""
    label, text = _width_label(predictor, term), f"LogNormal(log {typical:.4g}, 1)"
    name, default = f"width[{label}]", default_prior(LogNormal, 0.0, 1.0, unit=typical, text=text)
    prior = choices.for_scale(default, name)
    if prior.kind == "fixed" and choices.names(name):
        raise BayesfoundError(f"To fix {name}, write width={prior.value:g} in the term.")
    is_kept = prior.kind == "given" and choices.names(name)
    return Scale(
        name,
        prior if is_kept else default,
        term.reach,
        "width",
        label,
        is_flat_at_mode=not prior.is_proper,
    )


def _correlation_labels(term: Grouping) -> list[str]:
    effects, listed = term.effects, pairs(len(term.effects) * term.correlated)
    return [f"{effects[j]}, {effects[i]}|{term.factor}" for j, i in listed]


def _group_scales(
    predictor: Predictor, term: Grouping, choices: PriorChoices, assembled: Assembled
) -> tuple[list[Scale], np.ndarray]:
    """Return a group term's scales, and the centres of the values that its effects multiply.

    Default priors on the effects at x = 0 would force the slopes together when x is far from 0.
    So the values are centred, unless the user's own priors speak of the uncentred effects.
    """
    response = assembled.response

    def mean(function: Callable[[Array], Array]) -> Array:
        def sums(part: Table) -> Array:
            weights = response.weights(part)
            return np.append(weights.sum(), weights @ function(term.values(part)))

        totals = assembled.rows.fold(sums, names=[*term.variables(False), *response.variables])
        return totals[1:] / totals[0]

    labels, count = [f"{effect}|{term.factor}" for effect in term.effects], len(term.effects)
    correlations = [
        choices.for_correlation(count, column, f"cor[{label}]", "cor")
        for label, (column, _) in zip(_correlation_labels(term), pairs(count), strict=False)
    ]

    def sd_priors(sizes: np.ndarray) -> list[Prior]:
        return [
            choices.for_scale(half_t(size), f"tau[{label}]", term.label, term.written)
            for label, size in zip(labels, sizes, strict=True)
        ]

    centres = np.zeros(count)
    deciding = [sd_priors(np.ones(count))[0], *correlations]
    if term.intercept and correlations and all(p.kind in ("default", "flat") for p in deciding):
        centres[1:] = mean(np.asarray)[1:]
    sizes = np.sqrt(mean(lambda values: np.square(values - centres))) if term.slopes else np.ones(1)
    if (is_constant := sizes <= 1e-13 * np.abs(centres)).any():
        raise BayesfoundError(
            f"In {term.label}, {listing(np.array(term.effects)[is_constant])} is the same in every "
            "row, so it has no slope. Remove it."
        )
    sizes = predictor.spread / sizes
    scales = [
        _scale(predictor, "tau", *each)
        for each in zip(labels, sd_priors(sizes), sizes, strict=True)
    ]
    for label, prior in zip(_correlation_labels(term), correlations, strict=True):
        scale = _scale(predictor, "cor", label, prior, 1.0)
        is_shown = count == 2 and not centres.any()
        scales.append(scale if is_shown else replace(scale, name=f"partial_{scale.name}"))
    if centres.any():
        scales[0] = replace(scales[0], name=f"centred_{scales[0].name}")
    return scales, centres


def _group_starts(predictors: Sequence[Predictor], start: int) -> dict[tuple[int, str], int]:
    """Place the group terms after `start`, with all those of the largest factor last."""
    terms = [(k, term) for k, each in enumerate(predictors) for term in each.design.groups]
    sizes: Counter[str] = Counter()
    for _, term in terms:
        sizes[term.factor] += len(term.effects) * len(term.cells)
        limits.check_effects(sizes[term.factor] // len(term.cells), term.factor)
    starts = {}
    for k, term in sorted(terms, key=lambda pair: (sizes[pair[1].factor], pair[1].factor)):
        starts[k, term.label] = start
        start += len(term.effects) * len(term.cells)
    return starts


def _prior_names(predictors: Sequence[Predictor], family: Family) -> dict[str, str]:
    """Return every name that can take a prior, with what it stands for."""
    own = [parameter.name for parameter in family.free]
    coefficients = [each.named(name) for each in predictors for name in each.coef_names]
    for name, uses in Counter(own + coefficients).items():
        if uses > 1:
            raise BayesfoundError(
                f"Two parameters would be named {name!r}. Use the column in one term only, "
                f"rename it, or write I({name})."
            )
    known: dict[str, str] = {}
    for predictor in predictors:
        for name, meaning in _own_prior_names(predictor).items():
            known |= dict(zip(*map(predictor.spellings, (name, meaning)), strict=True))
            if name.endswith("]") and name.startswith(("tau[", "cor[", "slab[")):
                kind, _, label = name[:-1].partition("[")
                known[f"{kind}[{predictor.named(label)}]"] = predictor.named(meaning)
        radial = (t for t in predictor.design.terms if isinstance(t, Radial) and t.typical)
        own += [f"width[{_width_label(predictor, term)}]" for term in radial]
    return known | {name: name for name in own}


def _own_prior_names(predictor: Predictor) -> dict[str, str]:
    design, parameters = predictor.design, [INTERCEPT] * predictor.design.intercept
    for term, block in predictor.blocks:
        for penalty in block.penalties:
            parameters += [penalty.label, f"tau[{penalty.label}]"]
        if block.sparsity:
            kinds = block.sparsity.defaults(1.0, term.width, 1.0)
            parameters += [f"{kind}[{block.label}]" for kind in kinds]
        if block.is_free:
            parameters += term.names
    written = {group.label: group.written for group in design.groups}
    known = {
        name: labels[0] if len(labels) == 1 else written[labels[0]]
        for name, labels in design.spellings.items()
        if labels[0] not in design.offsets
    }
    for group in design.groups:
        parameters += [f"cor[{label}]" for label in _correlation_labels(group)]
        parameters += ["cor"] * bool(_correlation_labels(group))
        for label in (f"{effect}|{group.factor}" for effect in group.effects):
            # "x|g" names the slope's sd, also where the term was typed as (x|g).
            known = {name: to for name, to in known.items() if name != label.replace("|", " | ")}
            known[label] = f"tau[{label}]"
            parameters.append(known[label])
    return known | {name: name for name in parameters}


def _design_notes(predictors: Sequence[Predictor], layouts: Sequence[Layout]) -> list[str]:
    notes = [
        f"{predictor.named(term.label)} has no columns, because a factor has a single level or "
        "earlier terms cover it. It was left out."
        for predictor in predictors
        for term in predictor.design.terms
        if term.width == 0
    ]
    both = zip(predictors, layouts, strict=True)
    if aliased := [predictor.named(name) for predictor, layout in both for name in layout.aliased]:
        notes.append(
            f"Left out {listing(aliased)} as aliased: each is a combination of earlier "
            "columns, so its coefficient is NaN."
        )
    return notes
