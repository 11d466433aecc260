"""Giving every parameter its name, its prior and its place: from designs to a `LatentModel`."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import numpyro.distributions as dist

from bayesfound.base import limits
from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing
from bayesfound.data.table import Table
from bayesfound.families.base import Family
from bayesfound.model.assembly import Assembled
from bayesfound.model.design import INTERCEPT
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.layout import Layout, Penalised
from bayesfound.model.predictor import Predictor, learn_predictors
from bayesfound.model.runs import IndexedRun, NonlinearRun, PenalisedRun
from bayesfound.priors.choices import PriorChoices
from bayesfound.priors.hyperparameters import Hyperparameter
from bayesfound.priors.scalar import POSITIVE, default_prior, half_t
from bayesfound.terms.base import Term
from bayesfound.terms.dictionary import Radial, radials_in
from bayesfound.terms.indexed import Setting


def build_model(assembled: Assembled, priors: object) -> LatentModel:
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

    hyperparameters = list(_family_hyperparameters(response.family, choices, noise))
    penalised, indexed, nonlinear, start = [], [], [], 0
    widths: dict[Term, int] = {}  # The classes of a categorical response share them.
    runs = _indexed_runs(predictors, sum(layout.size for layout in layouts))
    for k, (predictor, layout, view) in enumerate(zip(predictors, layouts, views, strict=True)):
        for block in layout.penalised:
            own = list(_block_hyperparameters(predictor, block, view, count))
            latent = slice(start + block.latent.start, start + block.latent.stop)
            indices = tuple(range(len(hyperparameters), len(hyperparameters) + len(own)))
            label = predictor.named(block.label)
            penalised.append(PenalisedRun(label, latent, indices, block.weights, block.sparsity))
            hyperparameters += own
            shaped = next(t for t in predictor.design.terms if t.label == block.term)
            for radial in radials_in([shaped]):
                if radial.typical and radial not in widths:
                    widths[radial] = len(hyperparameters)
                    hyperparameters.append(
                        _width_hyperparameter(predictor, radial, radial.typical, choices)
                    )
            if shaped in widths or not shaped.is_linear:
                rotation = layout.rotation(block.term)
                nonlinear.append(
                    NonlinearRun(label, shaped, k, latent, rotation, widths.get(shaped))
                )
        start += layout.size
        predictors[k], lists = _with_indexed_terms_specified(predictor, view, assembled)
        for term, own in zip(predictors[k].design.indexed, lists, strict=True):
            indices = tuple(range(len(hyperparameters), len(hyperparameters) + len(own)))
            indexed.append(
                IndexedRun(predictor.named(term.label), term, k, runs[k, term.label], indices)
            )
            hyperparameters += own

    model = LatentModel(
        tuple(design.formula for design in assembled.designs),
        response,
        rows,
        tuple(predictors),
        tuple(layouts),
        tuple(hyperparameters),
        tuple(penalised),
        tuple(indexed),
        {
            predictor.named(penalty.label): penalty.lam if penalty.is_plain else np.nan
            for predictor in predictors
            for _, block in predictor.blocks
            for penalty in block.penalties
            if block.sparsity is None or block.sparsity.slope
        },
        count,
        (*assembled.notes, *_design_notes(predictors, layouts)),
        tuple(nonlinear),
    )
    if model.indexed:
        remedy = "Only the factor with the most groups is exempt; merge the groups of the others."
        limits.check_columns(model.latent.dense_size, "The model, with its group effects,", remedy)
        remedy = "Use fewer groups or smaller terms."
        limits.check_array(
            model.latent.size * model.latent.dense_size, "The groups' cross-products", remedy
        )
    return model


def _lay_out(predictor: Predictor, choices: PriorChoices) -> Layout:
    for term, block in predictor.blocks:
        for penalty in block.penalties:
            names = f"tau[{penalty.label}]", penalty.label, term.label
            if penalty.lam is not None and choices.names(*names):
                raise BayesfoundError(
                    f"{penalty.label} has both lam and a prior, and lam is its prior. Give one."
                )
    layout, design = predictor.lay_out(choices), predictor.design
    if not (layout.unpenalised or layout.penalised or design.offsets or design.indexed):
        raise BayesfoundError(f"The formula {design.formula!r} has no terms. Add one, such as 1.")
    return layout


def _family_hyperparameters(
    family: Family, choices: PriorChoices, noise: float
) -> Iterator[Hyperparameter]:
    for parameter in family.free:
        default = parameter.prior or half_t(noise)
        choose = choices.for_scale if parameter.support == POSITIVE else choices.for_bounded
        is_kept = parameter.is_penalised and not choices.names(parameter.name)
        prior = default if is_kept else choose(default, parameter.name)
        levels_off = not prior.is_proper and parameter.limit < np.inf
        yield Hyperparameter(
            parameter.name,
            default if levels_off else prior,
            parameter.typical if parameter.prior else noise,
            limit=parameter.limit,
            is_flat_at_mode=levels_off,
            support=parameter.support,
        )


def _block_hyperparameters(
    predictor: Predictor, block: Penalised, choices: PriorChoices, observations: float
) -> Iterator[Hyperparameter]:
    defaults = {"tau": half_t(predictor.spread)}
    if block.sparsity:
        defaults = dict(block.sparsity.defaults(predictor.spread, block.rank, observations))
    default = defaults.pop("tau")
    typical = min(predictor.spread, default.unit)
    for (label, lam), gain in zip(block.lams.items(), block.gains, strict=True):
        prior = choices.for_scale(default, f"tau[{label}]", label, block.term)
        hyper = Hyperparameter.of(
            "tau", predictor.named(label), prior if lam is None else None, typical
        )
        yield replace(hyper, gain=gain, power=block.power, lam=lam)
    for kind, default in defaults.items():
        name = f"{kind}[{block.label}]"
        prior = choices.for_scale(default, name, block.term) if choices.names(name) else default
        yield Hyperparameter.of(kind, predictor.named(block.label), prior, default.unit)


def _width_label(predictor: Predictor, term: Radial) -> str:
    return term.label if predictor.label is not None else predictor.named(term.label)


def _width_hyperparameter(
    predictor: Predictor, term: Radial, typical: float, choices: PriorChoices
) -> Hyperparameter:
    """The likelihood levels off at both ends of a width, so only `map()` can take it as flat."""
    label, text = _width_label(predictor, term), f"LogNormal(log {typical:.4g}, 1)"
    name, default = (
        f"width[{label}]",
        default_prior(dist.LogNormal, 0.0, 1.0, unit=typical, text=text),
    )
    prior = choices.for_scale(default, name)
    if prior.kind == "fixed" and choices.names(name):
        raise BayesfoundError(f"To fix {name}, write width={prior.value:g} in the term.")
    is_kept = prior.kind == "given" and choices.names(name)
    return Hyperparameter(
        name,
        prior if is_kept else default,
        term.reach,
        "width",
        label,
        is_flat_at_mode=not prior.is_proper,
    )


def _with_indexed_terms_specified(
    predictor: Predictor, choices: PriorChoices, assembled: Assembled
) -> tuple[Predictor, list[list[Hyperparameter]]]:
    """Return the predictor, and the hyperparameters of each of its indexed terms."""
    response, found = assembled.response, []

    def mean(names: Sequence[str], function: Callable[[Table], Array]) -> Array:
        def sums(part: Table) -> Array:
            weights = response.weights(part)
            return np.append(weights.sum(), weights @ function(part))

        totals = assembled.rows.fold(sums, names=[*names, *response.variables])
        return totals[1:] / totals[0]

    for term in predictor.design.indexed:
        setting = Setting(choices, predictor.spread, predictor.named, partial(mean, term.variables))
        found.append(term.specified(setting))
    design = predictor.design.with_terms(term for term, _ in found)
    return replace(predictor, design=design) if found else predictor, [own for _, own in found]


def _indexed_runs(predictors: Sequence[Predictor], start: int) -> dict[tuple[int, str], slice]:
    """Place the indexed terms after `start`, with all those of the largest factor last."""
    terms = [(k, term) for k, each in enumerate(predictors) for term in each.design.indexed]
    sizes: Counter[str] = Counter()
    for _, term in terms:
        sizes[term.factor] += math.prod(term.prior.shape)
        limits.check_effects(sizes[term.factor] // term.prior.shape[1], term.factor)
    runs = {}
    for k, term in sorted(terms, key=lambda pair: (sizes[pair[1].factor], pair[1].factor)):
        runs[k, term.label] = slice(start, start := start + math.prod(term.prior.shape))
    return runs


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
            if name not in predictor.coef_names and (parts := re.fullmatch(r"(\w+)\[(.+)\]", name)):
                known[f"{parts[1]}[{predictor.named(parts[2])}]"] = predictor.named(meaning)
        radial = (t for t in radials_in(predictor.design.terms) if t.typical)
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
            parameters += term.coef_names
    # Of the names of several terms at once, such as (1|a/b), the first stands for the rest.
    written = {labels: name for name, labels in reversed(list(design.spellings.items()))}
    known = {
        name: labels[0] if len(labels) == 1 else written[labels]
        for name, labels in design.spellings.items()
        if labels[0] not in design.offsets
    }
    for each in design.indexed:
        own = each.prior_names()
        hidden = {name.replace("|", " | ") for name in own if "|" in name}
        known = {name: to for name, to in known.items() if name not in hidden} | own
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
