"""What a name in ``effect()`` stands for, in a model: a term or a column."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice, warn
from bayesfound.base.names import resolve
from bayesfound.data.streamed import at_hand
from bayesfound.data.table import Table
from bayesfound.families.links import LINKS
from bayesfound.formula.expressions import columns_in
from bayesfound.model.latent_model import Spec
from bayesfound.results.fits.curves import Evaluator, Form
from bayesfound.results.prediction.effects import Curves, Subject
from bayesfound.results.prediction.estimability import find_breaches
from bayesfound.results.prediction.grid import Domain, Grid, crossed
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import Rows
from bayesfound.terms.dictionary import Dictionary
from bayesfound.terms.groups import Grouping

_CHECKED_ROWS = 20_000

Spread = Callable[[Callable[[Evaluator], Array], Form], Curves]
"""Runs an evaluation over a fit's uncertainty."""


def find_subject(
    spec: Spec, spread: Spread, name: str, kind: str | None, data: object, options: dict
) -> Subject:
    """A name that is both a column and a term means the column."""
    columns = {} if kind == "term" else {each: each for each in spec.variables()}
    terms = {} if kind == "mean" else {each: each for each in spec.spellings}
    quantity = Quantity(spec, "mean", parameter := options.get("parameter"))
    if parameter is not None:
        own = f"{parameter}_"
        terms = {key: t for t in terms if t.startswith(own) for key in (t, t.removeprefix(own))}
    found = resolve(name, terms | columns, "effect")
    is_column = found in columns
    for option in options.keys() - {"parameter", *["groups"] * is_column}:
        raise BayesfoundError(f"The effect of {found} takes no {option}. Remove it.")
    if not is_column:
        return _term_subject(spec, spread, found, data)
    if found not in spec.variables(quantity.unused):
        raise BayesfoundError(
            f"{found} is not in the formula for {parameter or 'the mean'}. Choose the formula "
            f"with parameter=, from None and {listing(spec.family.modelled)}."
        )
    return column_subject(spec, spread, found, kind or "mean", data, **options)


def column_subject(
    spec: Spec,
    spread: Spread,
    name: str,
    kind: str,
    data: object,
    groups: str = "population",
    parameter: str | None = None,
) -> Subject:
    """`name` need not be a column of this model, since an average's fits differ in theirs."""
    require_choice("groups", groups, ("population", "fitted", "zero"))
    quantity = Quantity(spec, kind, parameter)
    omitted = {*quantity.unused, *(term.label for term in spec.pooled if groups == "zero")}
    pooled = [term for term in spec.pooled if term.label not in omitted]
    # The population's rows need not say which group they are in.
    naming = "fitted" if groups == "fitted" else "new"
    given = Rows.read(spec, data, omitted, naming, counts=True).table
    rows = given if data is None else given.complete(but=name)

    def evaluate(grid: Grid) -> Curves:
        named = grid.points.columns.keys()
        unnamed = [t for t in pooled if groups == "population" and not named >= _naming(t.term)]
        labels = frozenset(term.label for term in unnamed)
        # They add nothing to a linear mean, and leave an inverse none, so its median stands in.
        is_idle = quantity.is_linear or quantity.link is LINKS["inverse"]
        left_out, integrated = (omitted | labels, frozenset()) if is_idle else (omitted, labels)
        lacks_moments = any(quantity.lacks_moments(term.predictor) for term in unnamed)

        def averaged(at: Evaluator) -> Array:
            return replace(at, integrated=integrated).averaged(grid, rows, quantity, left_out)

        form = Form(quantity.is_linear, len(unnamed) < len(pooled), lacks_moments)
        return _only_estimable(spread(averaged, form), spec, grid, at_hand(rows), omitted)

    domain = Domain.of(at_hand(rows), spec.factors, spec.response.freq_weights)
    return Subject(domain, (name,), spec.variables(omitted), evaluate, quantity.classes)


def _naming(term: Grouping) -> set[str]:
    """Return the columns that define its groups."""
    return set(columns_in(*(levels.expression for levels in term.factors)))


def _only_estimable(
    curves: Curves, spec: Spec, grid: Grid, rows: Table, omitted: set[str]
) -> Curves:
    """Give NaN to the points that average over rows that have no prediction."""
    if not any(layout.aliased for layout in spec.layouts):
        return curves
    levels = (n for n, own in rows.types.items() if own.kind == "label" or n in spec.factors)
    named = set(levels).intersection(spec.variables(omitted, levels=False))
    kinds = rows.distinct(sorted(named))[0].sample(1 + _CHECKED_ROWS // len(grid.points))
    is_lost = find_breaches(spec, crossed(grid.points, kinds), omitted)[1]
    if not (is_lost := is_lost.reshape(len(grid.points), -1).any(axis=1)).any():
        return curves
    warn(
        "The effect is NaN where it would average over a combination of levels or values that the "
        "training data says nothing of. Drop a redundant term, or give by= to see the others."
    )
    for values in (curves.estimate, curves.roots, curves.draws):
        values[:, is_lost] = np.nan
    return curves


def _term_subject(spec: Spec, spread: Spread, name: str, data: object) -> Subject:
    labels = spec.find(name, "effect")
    found = [
        (k, label)
        for k, predictor in enumerate(spec.predictors)
        for label in predictor.design.labels
        if predictor.named(label) in labels
    ]
    design, label = spec.predictors[found[0][0]].design, found[0][1]
    if len({own for _, own in found}) > 1 or not (columns := design.reads()[label]):
        raise BayesfoundError(
            f"{name} has no single curve. Name one term that has a column, or see summary()."
        )
    rows = Rows.read(spec, data, spec.reads.keys() - labels, counts=True).table
    domain = Domain.of(at_hand(rows), spec.factors, spec.response.freq_weights)
    term = design.part(label)
    form = Form(is_linear=True, has_groups=isinstance(term, Grouping))
    # A smooth is centred already, and a factor keeps its baseline.
    is_centred = isinstance(term, Dictionary) or (
        bool(getattr(term, "names", ())) and not any(map(domain.is_discrete, columns))
    )

    def evaluate(grid: Grid, at: Evaluator) -> Array:
        centres = is_centred and not grid.is_difference
        return np.array([at.term(k, label, grid.points, centres, domain.rows) for k, _ in found])

    classes = None
    if len(found) > 1 or (name != min(labels) and spec.response.many_classes is not None):
        classes = pd.Index(spec.response.many_classes)[[k + 1 for k, _ in found]]
    return Subject(
        domain,
        columns,
        columns,
        lambda grid: spread(partial(evaluate, grid), form),
        classes,
        getattr(term, "held", {}),
    )
