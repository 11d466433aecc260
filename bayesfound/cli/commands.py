"""The commands. Each takes the options and the warnings so far, and returns its output."""

import argparse
import csv
import json
import math
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from bayesfound.api import deferred
from bayesfound.api.model import Model
from bayesfound.base.errors import BayesfoundError, counted, warn
from bayesfound.cli.spreadsheet import as_csv
from bayesfound.data.atomic import destination, replacing
from bayesfound.data.conversion import learn_conversion
from bayesfound.data.delimited import Delimited
from bayesfound.data.file_parts import open_parts
from bayesfound.data.files import File, reading
from bayesfound.data.sources import Source, open_source
from bayesfound.data.table import Table
from bayesfound.families.ordinal import Ordinal
from bayesfound.families.quantile import Quantile
from bayesfound.formula.expressions import columns_in
from bayesfound.formula.parser import parse_formula
from bayesfound.results.estimands.estimates import Estimates
from bayesfound.results.fits.map_fit import MapFit
from bayesfound.results.fits.posterior import Posterior
from bayesfound.results.prediction.forecaster import Forecaster
from bayesfound.results.prediction.losses import NAMED
from bayesfound.terms import TERM_CALLS

Notes = Callable[[], list[str]]


def fit(options: argparse.Namespace, notes: Notes) -> str:
    if options.no_data and not options.save:
        raise BayesfoundError("--no-data says how to save the fit. Add --save OUT.nc.")
    _check_outputs([options.save, options.report], [options.data])
    result = _fitted(_model(options.formula, _file(options), options), options)
    if options.save:
        result.save(options.save, data=not options.no_data)
    if options.report:
        result.report(options.report)
    if not options.json:
        return f"{result}\n"
    run = {"engine": result.engine, "seed": result.seed} if isinstance(result, Posterior) else {}
    return _as_json(
        formula="; ".join(options.formula),
        rows=len(result._rows),
        **run,
        summary={name: _finite(row) for name, row in result.summary().iterrows()},
        edf=_finite(result.edf),
        lam=_finite(result.lam),
        warnings=notes(),
    )


def predict(options: argparse.Namespace, notes: Notes) -> str:
    _check_outputs([options.out], [options.fit, options.data, *filter(None, [options.loss])])
    if options.out and Path(options.out).suffix.lower() in (".xlsx", ".xls", ".parquet"):
        raise BayesfoundError(f"predict writes CSV, which {options.out} is not. Name it .csv.")
    saved, kept = deferred.load(options.fit), list(dict.fromkeys(options.keep))
    loss = _loss(options.loss)

    def lines() -> Iterator[str]:
        gaps = 0
        for i, (rows, cells) in enumerate(_blocks(saved, options, kept)):
            table = saved.predict(rows, prob=options.prob, groups=options.groups, **_kind(options))
            if isinstance(table.columns, pd.MultiIndex):
                table.columns = [f"{name}[{label}]" for name, label in table.columns]
            if loss is not None:
                decisions = saved.decide(rows, loss=loss, groups=options.groups)
                table = pd.concat([table, decisions], axis=1)
            if clashes := [name for name in kept if name in table.columns]:
                raise BayesfoundError(
                    f"The output has its own column {clashes[0]!r}. Rename yours."
                )
            gaps += int(table.iloc[:, 0].isna().sum())
            columns = [each.set_axis(table.index) for each in cells]
            yield as_csv(pd.concat([*columns, table], axis=1), has_header=i == 0)
        if gaps:
            warn(f"There is no prediction for {counted(gaps, 'row')}, as where a value is missing.")

    if not options.out:
        sys.stdout.writelines(text.replace("\r\n", "\n") for text in lines())
        return ""
    with replacing(options.out) as draft, draft.open("w", encoding="utf-8", newline="") as stream:
        stream.writelines(lines())
    return ""


def _loss(given: str | None) -> str | pd.DataFrame | None:
    if given is None or given in NAMED:
        return given
    with reading(path := Path(given).expanduser()):
        text = Delimited.open(path, ())
        blocks = list(text.blocks()) or [pd.DataFrame(columns=range(len(text.header)), dtype="str")]
    cells = pd.concat(blocks).fillna("").apply(lambda own: own.str.strip())
    cells = (
        cells[cells.ne("").any(axis=1)].set_index(0).rename(columns=dict(enumerate(text.header)))
    )
    cells = cells.loc[:, cells.ne("").any()].rename_axis(None)
    return cells.replace(",", ".", regex=True) if text.separator == ";" else cells


def _blocks(
    saved: Forecaster, options: argparse.Namespace, kept: list[str]
) -> Iterator[tuple[Source | Table, list[pd.Series]]]:
    """Yield the rows to predict with their `kept` cells: a large file's in parts."""
    # The header is found by the columns that this prediction cannot do without.
    wanted, types = [*saved._needed(options.kind, options.groups), *kept], saved._all_rows.types
    unread = set(columns_in(saved._response.expression)).difference(
        saved._variables, saved._response.noise_columns
    )
    file = _file(options)
    if parts := open_parts(file, wanted, types):
        names = [name for name in types if name in parts.names and name not in unread]
        parts.require(wanted)
        parts.keep(read := list(dict.fromkeys([*names, *kept])))
        if parts.length:
            conversion = learn_conversion(parts, names, saved._group_columns, types)
            for part in parts.each(read):
                yield conversion.table(part, names), list(map(part.cells, kept))
            return
    source = open_source(file, wanted, types)
    source.require(kept)
    yield source, list(map(source.cells, kept))


def means(options: argparse.Namespace, notes: Notes) -> str:
    found = {"means": _averages(deferred.load(options.fit), options)}
    if asked := _given(
        method=options.contrast, over=options.over, scale=options.scale, reference=options.reference
    ):
        found["contrasts"] = found["means"].contrast(**asked)
    if not options.json:
        return (
            "\n\n".join(
                own._text(options.prob, options.simultaneous, own is [*found.values()][-1])
                for own in found.values()
            )
            + "\n"
        )
    tables = {name: own.summary(options.prob, options.simultaneous) for name, own in found.items()}
    return _as_json(**{name: _records(table) for name, table in tables.items()}, warnings=notes())


def _averages(saved: Forecaster, options: argparse.Namespace) -> Estimates:
    data = options.data and _file(options)
    shared = _kind(options) | _given(
        groups=options.groups, parameter=options.parameter, within=options.within
    )
    if options.weights:
        if not data or options.columns or options.at or options.slope or options.balanced:
            raise BayesfoundError(
                "--weights averages the cells of --data as they are. Give that, split it with "
                "--within, and set no column."
            )
        return saved.poststratify(data, weights=options.weights, **shared)
    at: dict[str, list[str]] = {}
    for name, equals, values in (text.partition("=") for text in options.at):
        if not equals:
            raise BayesfoundError(f"--at {name} has no values. Write it as --at {name}=1,2.")
        at.setdefault(name.strip(), []).extend(_cells(values))
    ask = partial(saved.slopes, options.slope) if options.slope else saved.means
    return ask(*options.columns, at=at, data=data, balanced=options.balanced, **shared)


def _kind(options: argparse.Namespace) -> dict[str, Any]:
    lists = _given(q=options.q, time=options.time)
    return {"kind": options.kind} | {
        name: own if own[1:] else own[0] for name, own in lists.items()
    }


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _cells(text: str) -> list[str]:
    return next(csv.reader([text], skipinitialspace=True))


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each row's labels and numbers. A column that has a statistic's name gains a _."""
    labels = table.index.to_frame(index=False).rename(columns=lambda x: x + "_" * (x in table))
    rows = zip(labels.to_dict("records"), table.iterrows(), strict=True)
    return [own | _finite(numbers) for own, (_, numbers) in rows]


def compare(options: argparse.Namespace, notes: Notes) -> str:
    formulas = list(dict.fromkeys(options.formula))
    if len(formulas) < 2:
        raise BayesfoundError("Give two or more different formulas, each in its own quotes.")
    parsed = [parse_formula(text, TERM_CALLS) for text in formulas]
    named = [name for formula in parsed for name in formula.named_columns]
    extra = options.trials, options.freq_weights, options.var_weights, options.se, options.group
    wanted = dict.fromkeys([*named, *filter(None, extra)])
    source = open_source(_file(options), wanted).numbered()
    source.require(wanted)
    models = {text: _model(text, source, options) for text in formulas}
    # Scores can be compared only on the same rows.
    frame = source.frame
    assert isinstance(frame, pd.DataFrame)
    shared = pd.Series(True, frame.index)
    for model in models.values():
        shared &= shared.index.isin(model._rows.index)
    source = replace(source, frame=frame[shared])
    fits = {}
    for text, model in models.items():
        if (dropped := len(model._rows) - shared.sum()) > 0:
            warn(f"{text} leaves out {counted(dropped, 'row')} that another formula cannot use.")
        fits[text] = _fitted(_model(text, source, options) if dropped else model, options)
    group = None
    if options.group:
        group = source.table([options.group], [options.group]).columns[options.group]
    table = deferred.compare(fits, group)
    if options.json:
        rows = {text: _finite(row) for text, row in table.iterrows()}
        return _as_json(comparison=rows, warnings=notes())
    return table.to_string(float_format="{:.2f}".format) + "\n"


def _check_outputs(outputs: Collection[str | None], inputs: Collection[str]) -> None:
    """Refuse before the work is done, and never write over an input."""
    taken = {Path(path).expanduser().resolve() for path in inputs}
    for path in (path for path in outputs if path is not None):
        if (target := destination(path)) in taken:
            raise BayesfoundError(f"{path} is also an input or another output. Use a new name.")
        taken.add(target)


def _file(options: argparse.Namespace) -> File:
    dayfirst = None if options.dates is None else options.dates == "day-first"
    stream = getattr(options, "stream", None)
    return File(options.data, options.decimal, dayfirst, options.sheet, stream)


def _model(formula: str | list[str], data: File | Source, options: argparse.Namespace) -> Model:
    if options.quantile is not None and options.family not in ("gaussian", "quantile"):
        raise BayesfoundError("Give either --quantile or --family.")
    family = options.family if options.quantile is None else Quantile(options.quantile)
    if options.levels is not None:
        if family not in ("gaussian", "ordinal"):
            raise BayesfoundError("--levels is for the ordinal family. Remove it.")
        family = Ordinal(_cells(options.levels))
    return Model(
        formula,
        data,
        family=family,
        se=options.se,
        link=options.link,
        trials=options.trials,
        event=options.event,
        priors=options.priors,
        freq_weights=options.freq_weights,
        var_weights=options.var_weights,
    )


def _fitted(model: Model, options: argparse.Namespace) -> MapFit | Posterior:
    return model.map() if options.map else model.sample(options.draws, seed=options.seed)


def _finite(values: pd.Series) -> dict[str, Any]:
    return {
        str(name): None if isinstance(x, float) and not math.isfinite(x) else x
        for name, x in values.items()
    }


def _as_json(**fields: Any) -> str:
    return json.dumps(fields, indent=2, default=str) + "\n"
