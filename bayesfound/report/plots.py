"""`plot()`: which panels a fit gets."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bayesfound.base.arrays import Array
from bayesfound.base.errors import BayesfoundError, listing, require_choice
from bayesfound.base.names import resolve
from bayesfound.data.table import Table, Withheld, as_given
from bayesfound.programs.fits import ProgramFit
from bayesfound.report.boundary import draw_boundary
from bayesfound.report.canvas import DOTS, canvas, draw_points
from bayesfound.report.curves import draw_effect
from bayesfound.results.checks.residuals import measurements
from bayesfound.results.fits.base import Fit
from bayesfound.results.prediction.forecaster import Forecaster

Panel = tuple[str, Callable[[Axes], None]]

MOST_PANELS = 24


def plot_fit(
    fit: Forecaster,
    names: str | Iterable[str] | None,
    prob: float,
    kind: str | None,
    most: int = MOST_PANELS,
) -> Figure:
    chosen = kind or ("term" if isinstance(fit, Fit) else "mean")
    require_choice("kind", chosen, ("term", "mean", "boundary")[not isinstance(fit, Fit) :])
    response, link = fit._response.value.text, fit._response.family.scale_name
    title, plane = f"The prediction of {response}, with {100 * prob:g}% intervals", []
    if isinstance(fit, Fit) and chosen == "term":
        panels = list(_term_panels(fit, names, prob))
        target = response if link == "identity" else f"{response} on the {link} scale"
        title = f"Contributions to {target}, with {100 * prob:g}% intervals"
    else:
        known = {name: name for name in fit._needed("mean", "fitted")}
        listed = known if names is None else [names] if isinstance(names, str) else names
        columns = [resolve(name, known, "plot") for name in listed]
        panels = [(name, partial(_draw_mean, fit, name, prob)) for name in columns]
    if chosen == "boundary":
        panels, title, plane = [], "", _measured(fit, columns)
        if len(plane) != 2:
            offered = _measured(fit, fit._variables)
            raise BayesfoundError(
                "A boundary is drawn over two columns of numbers. Name them, as in "
                f"plot(['a', 'b'], kind='boundary'), from {listing(offered)}."
            )
    elif names is None and kind is None and fit._response.classes and len(fit._variables) == 2:
        plane = [] if isinstance(fit._rows, Withheld) else _measured(fit, fit._variables)
    if len(plane) == 2:
        name = "Decision boundary" if fit._response.classes else f"The prediction of {response}"
        panels.append((name, partial(draw_boundary, fit=fit, columns=plane)))
    if not panels:
        raise BayesfoundError("There is no term to draw besides the intercept. Use summary().")
    if names is None and len(panels) > most:
        panels, title = panels[:most], f"{title} (the first {most} of {len(panels):,})"
    with canvas(len(panels), title) as (figure, panel):
        for name, draw in panels:
            draw(panel(name))
    return figure


def plot_sites(fit: ProgramFit, prob: float, most: int = MOST_PANELS) -> Figure:
    """Draw a program's curves, and then its summary with a panel for each site."""
    summary, curves = fit.summary(prob), list(fit._smooths)[:most]
    by_site = summary.groupby(
        summary.index.str.replace(r"\[[\d, ]+\]$", "", regex=True), sort=False
    )
    hidden = [f"{name}_coef" for name in curves]
    sites = [pair for pair in by_site if pair[0] not in hidden][: most - len(curves)]
    title = f"Estimates with {100 * prob:g}% intervals"
    with canvas(len(curves) + len(sites), title, size=(4.4, 2.6)) as (figure, panel):
        for name in curves:
            draw_effect(panel(name), fit.effect(name, prob=prob), name, None, is_term=True)
        for name, table in sites:
            draw_points(panel(str(name)), table, "", zero=len(table) > 1)
    return figure


def _measured(fit: Forecaster, columns: Iterable[str]) -> list[str]:
    factors = fit._model.terms.factors if isinstance(fit, Fit) else ()
    return list(measurements(fit._all_rows, list(columns), factors))


def _term_panels(fit: Fit, names: str | Iterable[str] | None, prob: float) -> Iterator[Panel]:
    model, has_rows = fit._model, not isinstance(fit._rows, Withheld)
    wanted = None if names is None else model.terms.find(names, "plot")
    effects, summary = cache(partial(fit.group_effects, prob)), cache(partial(fit.summary, prob))
    residuals = cache(lambda: fit._working_residuals(fit._rows.sample(DOTS)))

    def draw_group(name: str, axes: Axes) -> None:
        draw_points(axes, effects().loc[name].sort_values("estimate"), "effect")

    def draw_coefficients(rows: list[str], axes: Axes) -> None:
        draw_points(axes, summary().loc[rows], "coefficient")

    def draw_term(k: int, label: str, has_dots: bool, axes: Axes) -> None:
        values, dots = fit.effect(label, prob=prob, kind="term"), None
        if has_dots:
            working, weights = residuals()
            dots = _dots(fit._rows.sample(DOTS), values, working[k], weights[k])
        draw_effect(axes, _levels_as_text(fit, values), "contribution", dots, is_term=True)

    for k, predictor in enumerate(model.predictors):
        design = predictor.design
        groups = {each.label: each.effect_labels for each in design.indexed if each.is_population}
        empty = [each for each in design.terms if not each.width]
        for term in design.parts:
            label = predictor.named(term.label)
            if term in empty or (wanted is not None and label not in wanted):
                continue
            if term.label in groups:
                for name in map(predictor.named, groups[term.label]):
                    yield name, partial(draw_group, name)
            elif term.coef_names and (len(term.variables) > 1 or not has_rows):
                yield label, partial(draw_coefficients, list(map(predictor.named, term.coef_names)))
            else:
                yield label, partial(draw_term, k, label, not term.held)


def _draw_mean(fit: Forecaster, name: str, prob: float, axes: Axes) -> None:
    values, rows, response = (
        _levels_as_text(fit, fit.effect(name, prob=prob, kind="mean")),
        fit._all_rows.sample(DOTS),
        fit._response,
    )
    if (classes := response.many_classes) is not None:
        stacked = pd.concat(
            {label: values.xs(label, axis=1, level="class") for label in classes}, names=["class"]
        )
        draw_effect(axes, stacked, "probability", None, is_term=False)
        return
    observed, trials = (
        response.observed(rows),
        response.as_responses(np.ones((1, len(rows))), rows)[0],
    )
    weights = (
        response.counts(rows) * trials if response.classes or response.trials else np.nan * trials
    )
    dots = (
        _dots(rows, values, observed / trials, weights)
        if fit._has_probabilities and not response.is_censored
        else None
    )
    quantity = "probability" if response.classes or response.trials else response.value.text
    draw_effect(axes, values, quantity if fit._has_probabilities else "margin", dots, is_term=False)


def _levels_as_text(fit: Forecaster, values: pd.DataFrame) -> pd.DataFrame:
    """Groups that are numbered must not be joined by a curve."""
    return values if _measured(fit, values.index.names[-1:]) else values.rename(index=str)


def _dots(table: Table, values: pd.DataFrame, y: Array, weights: Array) -> pd.DataFrame:
    columns = [as_given(table.columns[name], table.types[name]) for name in values.index.names]
    return pd.DataFrame(dict(zip([*values.index.names, 0, 1], [*columns, y, weights], strict=True)))
