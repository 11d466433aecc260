"""What a name in ``effect()`` stands for, in a model: a term or a column."""

from collections.abc import Callable, Sequence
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
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.runs import IndexedRun
from bayesfound.results.fits.curves import Evaluator, Form
from bayesfound.results.prediction.effects import Curves, Estimand
from bayesfound.results.prediction.estimability import find_breaches
from bayesfound.results.prediction.grid import Domain, Grid, crossed
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import Rows

_CHECKED_ROWS = 20_000

Spread = Callable[[Callable[[Evaluator], Array], Form], Curves]
"""Runs an evaluation over a fit's uncertainty."""


def find_estimand(
    model: LatentModel, spread: Spread, name: str, kind: str | None, data: object, options: dict
) -> Estimand:
    """A name that is both a column and a term means the column."""
    columns = {} if kind == "term" else {each: each for each in model.terms.variables()}
    terms = {} if kind == "mean" else {each: each for each in model.terms.spellings}
    quantity = Quantity(model, "mean", parameter := options.get("parameter"))
    if parameter is not None:
        own = f"{parameter}_"
        terms = {key: t for t in terms if t.startswith(own) for key in (t, t.removeprefix(own))}
    found = resolve(name, terms | columns, "effect")
    is_column = found in columns
    for option in options.keys() - {"parameter", *["groups"] * is_column}:
        raise BayesfoundError(f"The effect of {found} takes no {option}. Remove it.")
    if not is_column:
        return _term_estimand(model, spread, found, data)
    if found not in model.terms.variables(quantity.unused):
        raise BayesfoundError(
            f"{found} is not in the formula for {parameter or 'the mean'}. Choose the formula "
            f"with parameter=, from None and {listing(model.family.modelled)}."
        )
    return column_estimand(model, spread, found, kind or "mean", data, **options)


def column_estimand(
    model: LatentModel,
    spread: Spread,
    name: str,
    kind: str,
    data: object,
    groups: str = "population",
    parameter: str | None = None,
) -> Estimand:
    """`name` need not be a column of this model, since an average's fits differ in theirs."""
    require_choice("groups", groups, ("population", "fitted", "zero"))
    quantity = Quantity(model, kind, parameter)
    omitted = {*quantity.unused, *(term.label for term in model.groups if groups == "zero")}
    read = [term for term in model.indexed if term.label not in omitted]
    indexed = [term for term in read if term.term.is_population]
    # The population's rows need not say which group they are in.
    naming = "fitted" if groups == "fitted" else "new"
    given = Rows.read(model, data, omitted, naming, quantity.needs_noise, counts=True).table
    rows = given if data is None else given.complete(but=name)

    def evaluate(grid: Grid) -> Curves:
        _require_smooth(grid, read)
        named = grid.points.columns.keys()
        unnamed = [t for t in indexed if groups == "population" and not named >= set(t.term.naming)]
        labels = frozenset(term.label for term in unnamed)
        # They add nothing to a linear mean, and leave an inverse none, so its median stands in.
        is_idle = quantity.is_linear or quantity.link is LINKS["inverse"]
        left_out, integrated = (omitted | labels, frozenset()) if is_idle else (omitted, labels)
        lacks_moments = any(quantity.lacks_moments(term.predictor) for term in unnamed)

        def averaged(at: Evaluator) -> Array:
            return replace(at, integrated=integrated).averaged(grid, rows, quantity, left_out)

        series = {x for t in read if t not in indexed for x in model.terms.reads[t.label]}
        is_new = data is not None or not series.isdisjoint(named)
        form = Form(
            quantity.is_linear, len(unnamed) < len(read), lacks_moments, bool(series) and is_new
        )
        return _only_estimable(spread(averaged, form), model, grid, at_hand(rows), omitted)

    domain = Domain.of(at_hand(rows), model.terms.factors, model.response.freq_weights)
    return Estimand(domain, (name,), model.terms.variables(omitted), evaluate, quantity.classes)


def _require_smooth(grid: Grid, runs: Sequence[IndexedRun]) -> None:
    for each in runs if grid.derivative else ():
        if not each.term.is_population and (name := grid.index.names[-1]) in each.term.variables:
            raise BayesfoundError(
                f"{each.label} is rough, so there is no derivative in {name}. Compare two times "
                "with relative_to=, or name a smooth term."
            )


def _only_estimable(
    curves: Curves, model: LatentModel, grid: Grid, rows: Table, omitted: set[str]
) -> Curves:
    """Give NaN to the points that average over rows that have no prediction."""
    if not any(layout.aliased for layout in model.layouts):
        return curves
    levels = (n for n, own in rows.types.items() if own.kind == "label" or n in model.terms.factors)
    named = set(levels).intersection(model.terms.variables(omitted, levels=False))
    kinds = rows.distinct(sorted(named))[0].sample(1 + _CHECKED_ROWS // len(grid.points))
    is_lost = find_breaches(model, crossed(grid.points, kinds), omitted)[1]
    if not (is_lost := is_lost.reshape(len(grid.points), -1).any(axis=1)).any():
        return curves
    warn(
        "The effect is NaN where it would average over a combination of levels or values that the "
        "training data says nothing of. Drop a redundant term, or give by= to see the others."
    )
    for values in (curves.estimate, curves.roots, curves.draws):
        values[:, is_lost] = np.nan
    return curves


def _term_estimand(model: LatentModel, spread: Spread, name: str, data: object) -> Estimand:
    labels = model.terms.find(name, "effect")
    found = [
        (k, label)
        for k, predictor in enumerate(model.predictors)
        for label in predictor.design.labels
        if predictor.named(label) in labels
    ]
    design, label = model.predictors[found[0][0]].design, found[0][1]
    if len({own for _, own in found}) > 1 or not (columns := design.reads()[label]):
        raise BayesfoundError(
            f"{name} has no single curve. Name one term that has a column, or see summary()."
        )
    rows = Rows.read(model, data, model.terms.reads.keys() - labels, counts=True).table
    domain = Domain.of(at_hand(rows), model.terms.factors, model.response.freq_weights)
    term = design.part(label)
    indexed = [each for each in design.indexed if each is term]
    form = Form(True, bool(indexed), has_new_levels=any(not each.is_population for each in indexed))
    is_centred = term is not None and term.is_centred(any(map(domain.is_discrete, columns)))

    def evaluate(grid: Grid, at: Evaluator) -> Array:
        _require_smooth(grid, [each for each in model.series if each.label in labels])
        centres = is_centred and not grid.is_difference
        return np.array([at.term(k, label, grid.points, centres, domain.rows) for k, _ in found])

    classes = None
    if len(found) > 1 or (name != min(labels) and model.response.many_classes is not None):
        classes = pd.Index(model.response.many_classes)[[k + 1 for k, _ in found]]
    return Estimand(
        domain,
        columns,
        columns,
        lambda grid: spread(partial(evaluate, grid), form),
        classes,
        term.held if term else {},
    )
