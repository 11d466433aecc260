"""A model's prediction in the form that averages take, and its terms' own curves."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice
from bayesfound.base.names import resolve
from bayesfound.base.runtime import slices
from bayesfound.data.streamed import at_hand
from bayesfound.data.table import Table, first_of_each, hashed, sampled
from bayesfound.model.latent_model import LatentModel
from bayesfound.model.runs import IndexedRun
from bayesfound.results.estimands.curves import Curves
from bayesfound.results.estimands.effects import Estimand
from bayesfound.results.estimands.grid import Domain, Grid, crossed
from bayesfound.results.estimands.population import Population
from bayesfound.results.estimands.question import Prediction, Reads
from bayesfound.results.fits.averages import averaged
from bayesfound.results.fits.evaluator import Evaluator, Form
from bayesfound.results.prediction.back_transform import is_log
from bayesfound.results.prediction.estimability import find_breaches
from bayesfound.results.prediction.extrapolation import warn_of_extrapolation
from bayesfound.results.prediction.quantity import Quantity
from bayesfound.results.prediction.rows import Rows, with_noise

_CHECKED_ROWS, _CHECKED_AT_ONCE = 200_000, 20_000  # Of points × rows, for estimability.
_UNDEFINED = (
    "An estimate or its interval is NaN because some row has no such value in some draws, as "
    "where an inverse link's predictor is below 0. Use another link or kind."
)
_ROWS_QUANTILES = (
    "This is the average of each row's own quantile. For the share "
    "of all the rows above a value, use kind='survival'."
)

Spread = Callable[[Callable[[Evaluator], Array], Form], Curves]
"""Runs an evaluation over a fit's uncertainty."""


def prediction_of(quantity: Quantity, spread: Spread, groups: str) -> Prediction:
    """The points may hold other columns than this model's, since an average's fits differ."""
    require_choice("groups", groups, ("population", "fitted", "zero"))
    model = quantity.model
    omitted = {*quantity.unused, *(term.label for term in model.groups if groups == "zero")}
    indexed = [run for run in model.indexed if run.label not in omitted]

    def split(named: Collection[str]) -> tuple[list[IndexedRun], list[IndexedRun]]:
        """Return the indexed terms that keep their effects, and those that are integrated out."""
        averages = [run for run in indexed if groups == "population" and run.term.is_population]
        unnamed = [run for run in averages if not set(run.term.naming).issubset(named)]
        return [run for run in indexed if run not in unnamed], unnamed

    def reads(named: Collection[str]) -> Reads:
        kept = split(named)[0]
        linked = [name for run in kept for name in _locating(run)]
        return Reads([*model.terms.variables(omitted, levels=False), *linked], linked)

    def evaluate(grid: Grid, population: Population) -> Curves:
        _require_smooth(grid, indexed)
        if quantity.is_stepped and (grid.slope or grid.derivative):
            raise BayesfoundError(
                "A count's quantile moves in steps, so it has no slope. Compare its values, or "
                "use kind='mean'."
            )
        kept, unnamed = split({*grid.points.columns, *population.within, *population.named})
        if is_given := population.offered is not None:
            population = replace(
                population, rows=with_noise(model, population.rows, quantity.needs_noise)
            )
            for run in (
                run for run in kept if set(_locating(run)).issubset(population.rows.columns)
            ):
                run.term.require_clear(population.rows)
        rows, labels = at_hand(population.rows), frozenset(run.label for run in unnamed)
        warn_of_extrapolation(model, grid.points, omitted, names_rows=False)
        if is_given:
            warn_of_extrapolation(model, rows, omitted)
        unseen = _unseen(kept, grid.points, rows)
        left_out, integrated = (
            (omitted | labels, frozenset()) if quantity.ignores_groups else (omitted, labels)
        )

        def average(at: Evaluator) -> Array:
            at = replace(at, integrated=integrated, unseen=unseen)
            values = averaged(at, grid, population, quantity, left_out)
            is_level = quantity.kind == "link" and not (grid.is_difference or grid.slope)
            return values - model.coef.intercept(at.latent.T) if is_level else values

        drawn = [*unnamed, *(run for run in kept if run.label in unseen)]
        form = Form(
            quantity.is_linear,
            bool(kept),
            bool(unseen) or quantity.is_stepped,
            any(quantity.lacks_moments(run.predictor) for run in drawn),
            quantity.may_run_wild,
            quantity.reads_parameters,
        )
        curves = spread(average, form)
        if np.isnan(curves.estimate).any() or np.isnan(curves.draws).any():
            curves = curves.warned(_UNDEFINED)
        if quantity.kind == "quantile" and len(population.rows) > len(population.strata):
            curves = replace(curves, notes=(_ROWS_QUANTILES, *curves.notes))
        return _only_estimable(curves, quantity, grid, replace(population, rows=rows))

    return Prediction(
        quantity.title,
        model.terms.variables(omitted),
        reads,
        evaluate,
        model.terms.factors,
        quantity.classes,
        model.response.noise_columns * quantity.needs_noise,
        _ratio_remedy(quantity),
    )


def _ratio_remedy(quantity: Quantity) -> str:
    if quantity.kind == "link":
        return "" if replace(quantity, kind="mean").is_linear else "leave kind='link' out"
    is_as_written = quantity.kind in ("mean", "quantile") and not quantity.parameter
    is_logged = is_as_written and is_log(quantity.model.response.value)
    return "undo the log with kind='response'" * is_logged


def _locating(run: IndexedRun) -> tuple[str, ...]:
    """Return the columns that decide which of its effects a row sees."""
    return *run.term.naming, *(() if run.term.is_population else run.term.variables)


def _unseen(runs: Sequence[IndexedRun], points: Table, rows: Table) -> dict[str, Table]:
    """Return, by term, the combinations of points and rows whose levels training lacked."""
    found = {}
    for run in runs:
        set_ = [name for name in _locating(run) if name in points.columns]
        others = [name for name in _locating(run) if name not in set_]
        table = crossed(points.distinct(set_)[0], rows.distinct(others)[0])
        if (is_new := run.term.codes(table) < 0).any():
            found[run.label] = table.take(is_new)
    return found


def _require_smooth(grid: Grid, runs: Sequence[IndexedRun]) -> None:
    name = grid.index.names[-1] if grid.derivative else grid.slope and grid.slope.name
    for each in runs:
        if not each.term.is_population and name in each.term.variables:
            raise BayesfoundError(
                f"{each.label} is rough, so there is no derivative in {name}. Compare two times "
                "with relative_to=, or name a smooth term."
            )


def _only_estimable(
    curves: Curves, quantity: Quantity, grid: Grid, population: Population
) -> Curves:
    """Give NaN to the averages over rows that have no prediction, or no slope."""
    model, points, slope = quantity.model, grid.points, grid.slope
    if not any(layout.aliased for layout in model.layouts):
        return curves
    cells = population.cells(population.rows.columns.keys() - points.columns.keys())
    levels = [
        x
        for x in cells.rows.columns
        if x in model.terms.factors and x not in model.terms.group_columns
    ]
    # One row of each combination of levels, and as many others as there is time for.
    firsts = first_of_each(hashed([cells.strata, *map(cells.rows.keys, levels)], len(cells)))[0]
    places = np.union1d(firsts, sampled(len(cells), 1 + _CHECKED_ROWS // len(points)))
    is_lost = np.zeros((len(points), cells.strata_count), bool)
    for part in slices(len(places), 1 + _CHECKED_AT_ONCE // len(points)):
        table = crossed(points, cells.rows.take(places[part]))
        broken = np.zeros(len(table), bool)
        if not (slope and quantity.is_linear):
            broken |= find_breaches(model, table, quantity.unused)[1]
        if slope:
            ends = (slope.moved(table, np.full(len(table), x)) for x in (slope.high, slope.low))
            broken |= find_breaches(model, next(ends), quantity.unused, next(ends))[1]
        point, row = np.nonzero(broken.reshape(len(points), -1))
        is_lost[point, cells.strata[places[part][row]]] = True
    if not is_lost.any():
        return curves
    aliased = listing(model.coef.names[np.isnan(model.coef.affine_map[0])])
    for values in (curves.estimate, curves.roots, curves.draws):
        values[:, is_lost.ravel()] = np.nan
    return curves.warned(
        "The effect is NaN where it would average over a combination of levels or values that "
        f"the training data says nothing of: it depends on {aliased}. Drop a redundant term, or "
        "name the other columns to see the combinations that can be estimated."
    )


def find_term(model: LatentModel, name: str, kind: str | None, options: dict) -> str | None:
    """Return the term that a name in ``effect()`` stands for, or None if it is a column's."""
    columns = {} if kind == "term" else {each: each for each in model.terms.variables()}
    terms = {each: each for each in model.terms.spellings} if kind in (None, "term", "link") else {}
    if (parameter := Quantity(model, "mean", options.get("parameter")).parameter) is not None:
        own = f"{parameter}_"
        terms = {key: t for t in terms if t.startswith(own) for key in (t, t.removeprefix(own))}
    found = resolve(name, terms | columns, "effect")
    for option in options.keys() - {"parameter", *["groups", "q", "time"] * (found in columns)}:
        raise BayesfoundError(f"The effect of {found} takes no {option}. Remove it.")
    return None if found in columns else found


def term_estimand(model: LatentModel, spread: Spread, name: str, data: object) -> Estimand:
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
    series = [each for each in model.series if each.label in labels]
    is_centred = term is not None and term.is_centred(any(map(domain.is_discrete, columns)))

    def evaluate(grid: Grid) -> Curves:
        _require_smooth(grid, series)
        warn_of_extrapolation(
            model, grid.points, model.terms.reads.keys() - labels, names_rows=False
        )
        centres, points = is_centred and not grid.is_difference, grid.points
        unseen = _unseen(series, points, points.take(slice(1)))

        def values(at: Evaluator) -> Array:
            at = replace(at, unseen=unseen)
            return np.array([at.term(k, label, points, centres, domain.rows) for k, _ in found])

        return spread(values, Form(True, bool(indexed), bool(unseen)))

    classes = None
    if len(found) > 1 or (name != min(labels) and model.family.is_by_class):
        classes = pd.Index(model.response.many_classes)[[k + 1 for k, _ in found]]
    return Estimand(
        domain,
        columns,
        columns,
        evaluate,
        classes,
        term.held if term else {},
    )
