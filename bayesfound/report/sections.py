"""What a report says of each kind of fit."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from bayesfound.base.errors import BayesfoundError, counted
from bayesfound.data.table import Withheld, sampled
from bayesfound.inference.samplers.draws import GREATEST_R_HAT, LEAST_ESS
from bayesfound.inference.summaries import error_of_total
from bayesfound.learners.agreement import Agreement, map_vs_mcmc
from bayesfound.learners.averaging import Average
from bayesfound.learners.comparison import compare
from bayesfound.programs.fits import ProgramFit
from bayesfound.programs.mode_fit import ProgramMode
from bayesfound.programs.posterior import ProgramPosterior
from bayesfound.report import sampling
from bayesfound.report.agreement import plot_agreement, worst_rows
from bayesfound.report.blocks import Picture, Rows, Text
from bayesfound.report.contrasts import contrast_tables
from bayesfound.report.plots import plot_fit, plot_sites
from bayesfound.report.residuals import plot_checks
from bayesfound.results.checks.findings import Checks, Finding
from bayesfound.results.checks.residuals import observations
from bayesfound.results.fits import printing
from bayesfound.results.fits.base import Fit
from bayesfound.results.fits.diagnostics import Diagnostics
from bayesfound.results.fits.map_fit import MapFit
from bayesfound.results.fits.posterior import Posterior, PriorDraws
from bayesfound.results.prediction.forecaster import Forecaster
from bayesfound.results.tables import summary_text

Blocks = Iterator[Text | Picture | Rows]

_TRACED = 6
_PANELS = 12
_EXTREME_GROUPS = 5
_REPLICATED_ROWS, _REPLICATES = 2000, 60
_MOST_SENSITIVITIES = 200
_REPLICATED_SITES = 3
_HIGHEST_KS = 10
_COMPARED_PARAMETERS = 25


class Contents:
    """Each method yields one section's blocks, or none, and adds to `findings` as it goes."""

    def __init__(self, fit: Forecaster | ProgramFit, data: object) -> None:
        self.fit, self._data = fit, data
        self.findings: list[Finding] = []
        self.cautions: list[str] = []  # They concern a score, and not the fit.
        self.agreement: Agreement | None = None
        self._posterior = fit if isinstance(fit, Posterior | ProgramPosterior) else None
        # Here, so that rows which cannot be used are an error and not a missing section.
        self._held_out = None
        if data is not None and isinstance(fit, Forecaster):
            checks = fit.check(data)
            own = [
                replace(each, problem=each.problem and f"On the held-out rows: {each.problem}")
                for each in checks.findings[len(fit._sampling_checks()) :]
            ]
            self._held_out = Checks(own, checks.examined)

    @cached_property
    def title(self) -> tuple[str, str]:
        """What was fitted, and how."""
        fit = self.fit
        if isinstance(fit, Fit):
            facts = printing.facts_of((fit._sampled_from or fit)._model)
            return "; ".join(fit._model.formulas), f"{fit._heading}: {facts}"
        if isinstance(fit, ProgramFit):
            return fit._bound.name, f"{fit._heading} of a NumPyro program"
        return fit._response.expression.text, repr(fit).partition("\n")[0]

    def model(self) -> Blocks:
        fit = self.fit
        if isinstance(fit, Fit):
            yield _pairs(printing.term_lines(fit._model), "term", "description")
            yield _pairs(printing.prior_lines(fit._model), "parameter", "prior")
            remarks = [text for text in fit._remarks if text != getattr(fit, "verdict", "")]
            yield from map(Text, [*fit._model.notes, *remarks])
        elif isinstance(fit, ProgramFit):
            sites = fit._bound.sites.items()
            lines = [(name, f"{s.role}, shape {s.shape} {s.distribution}") for name, s in sites]
            yield _pairs(lines, "site", "description")
        elif isinstance(fit, Average):
            lines = [(name, repr(own).partition("\n")[0]) for name, own in fit.fits.items()]
            yield _pairs(lines, "fit", "description")
        else:
            yield Text(repr(fit), "code")

    def summary(self) -> Blocks:
        fit = self.fit
        if isinstance(fit, Average):
            yield Rows.of(fit.summary(), "Each fit's share of the predictive distribution.")
        elif isinstance(fit, Fit | ProgramFit):
            table, caption = self._summary, "Estimates with central 95% intervals."
            flagged = _has_not_mixed(table) if self._posterior else None
            yield Rows.of(summary_text(table), caption, flagged)
        if isinstance(fit, ProgramMode):
            self.findings += [Finding("mode", "", np.nan, text) for text in fit._remarks]
        if isinstance(fit, MapFit | Posterior) and (fit._model.penalised or fit._model.indexed):
            total = f"Effective degrees of freedom; {fit.edf.sum():.1f} in all."
            yield Rows.of(printing.smoothing_text(fit._model, fit.edf, fit.lam), total)

    def effects(self) -> Blocks:
        fit = self.fit
        if isinstance(fit, ProgramFit):
            yield Picture.of(plot_sites(fit, 0.95, _PANELS), "The program's sites.")
            return
        if not fit._variables:
            return
        caption = "The prediction along each column, averaged over the others, with the data."
        if isinstance(fit, Fit):
            caption = "Each term's own part. Dots are partial residuals, binned under a link."
        yield Picture.of(plot_fit(fit, None, 0.95, None, _PANELS), caption)
        if isinstance(fit, Fit) and fit._model.groups:
            for name, table in list(fit.group_effects().groupby("effect", sort=False))[:_PANELS]:
                ordered, caption = table.droplevel(0).sort_values("estimate"), f"Effects {name}"
                if len(ordered) > 3 * _EXTREME_GROUPS:
                    caption += f": the lowest and highest of {len(ordered):,} groups"
                    ordered = ordered.iloc[np.r_[:_EXTREME_GROUPS, -_EXTREME_GROUPS:0]]
                yield Rows.of(summary_text(ordered), f"{caption}.")

    def contrasts(self) -> Blocks:
        if isinstance(self.fit, Forecaster):
            yield from contrast_tables(self.fit)

    def checks(self) -> Blocks:
        fit = self.fit
        if isinstance(fit, ProgramMode | PriorDraws):
            return
        if isinstance(fit, Forecaster) and isinstance(fit._rows, Withheld):
            yield from self._checked(Checks(fit._sampling_checks(), None))
        yield from self._checked(fit.check())  # type: ignore[union-attr]

    def held_out(self) -> Blocks:
        if self._held_out is not None:
            yield from self._checked(self._held_out)

    def _checked(self, checks: Checks) -> Blocks:
        self.findings += checks.findings
        if len(table := checks.table):
            results = np.where(table["passed"], "passed", "failed")
            shown = table[["measured"]].assign(p=table["p"].map(_p), result=results)
            yield Rows.of(shown, "", ~table["passed"], is_numeric=False)
        if checks.examined and checks.examined.response.family.is_normalised:
            caption = "Quantile residuals are standard normal if the model is right."
            yield Picture.of(plot_checks(checks), caption)

    def convergence(self) -> Blocks:
        if not self._posterior:
            return
        table, own = self._summary, self._diagnostics
        diverging = own.statistics["diverging"]
        yield Text(f"{self._posterior.verdict} Divergent transitions: {diverging.sum():,}.")
        worst = table[table["sd"] > 0].sort_values("ess_bulk").index[:_TRACED]
        if len(worst):
            caption = (
                "The parameters with the smallest effective sample size. Chains should overlap, "
                "and their ranks stay in or near the grey band."
            ) + " Black marks are divergences." * bool(diverging.any())
            series = {name: own.series[name] for name in table.index if name in worst}
            yield Picture.of(sampling.plot_chains(series, table["ess_bulk"], diverging), caption)

    def replicates(self) -> Blocks:
        fit, sites = self.fit, []
        if isinstance(fit, ProgramFit):
            if fit._bound.can_simulate:
                sites = fit._replicates(_REPLICATED_ROWS, _REPLICATES)[:_REPLICATED_SITES]
        else:
            rows = observations(fit._response.counts(fit._rows))
            rows = rows[sampled(len(rows), _REPLICATED_ROWS)]
            if (simulated := fit._replicates(rows, _REPLICATES)) is not None:
                observed = fit._response.observed(fit._rows.take(rows))
                sites = [(fit._response.expression.text, observed, simulated)]
        if sites:
            caption = (
                f"{len(sites[0][1]):,} observations (black), among {_REPLICATES} tables that the "
                "fit simulates for the same rows."
            )
            yield Picture.of(sampling.plot_replicates(sites), caption)

    def left_out(self) -> Blocks:
        fit = self.fit
        if isinstance(fit, PriorDraws | ProgramMode):
            return
        if not self._posterior:
            yield Text(repr(fit.loo()), "code")
            if isinstance(fit, Average):
                table = compare(fit.fits).drop(columns=["weight", "warning"])
                yield Rows.of(table, "The fits, one by one.")
            return
        if not (found := self._diagnostics.left_out):
            raise BayesfoundError("It needs the training rows, probabilities and 100 draws.")
        counts, labels, scope = (
            np.ones(len(found.scores)),
            pd.Index(found.positions),
            "observations",
        )
        if isinstance(fit, Posterior):
            rows = fit._rows.take(found.positions)
            counts, labels = fit._response.counts(rows) * fit._response.powers(rows), rows.index
        if found.totals is None:
            scope += ", sampled at random"
        total = found.scores @ counts
        row = {
            "elpd": total,
            "se": error_of_total(found.scores, counts),
            "p": found.fitted @ counts - total,
            "greatest k": found.pareto_k.max(),
        }
        yield Rows.of(pd.DataFrame([row], ["PSIS-LOO"]), f"Over {counts.sum():,.0f} {scope}.")
        caption = "A high k marks a row that sways the fit. LOO-PIT should stay in its band."
        yield Picture.of(sampling.plot_left_out(found), caption)
        if (is_high := found.pareto_k > found.good_k).any():
            table = pd.DataFrame(
                {"k": found.pareto_k, "elpd": found.scores}, labels.to_flat_index()
            )
            self.cautions.append(
                f"Pareto k is above {found.good_k:.2f} for {counted(int(is_high.sum()), 'row')}. "
                "Such rows sway the fit and make the leave-one-out score less reliable: check them "
                "for errors. If groups are very small, score on held-out rows"
                + ("." if isinstance(self.fit, ProgramFit) else ", or by loo(group=).")
            )
            worst = table[is_high].nlargest(_HIGHEST_KS, "k").rename_axis("row")
            yield Rows.of(worst, "The rows with the highest k.")

    def sensitivity(self) -> Blocks:
        if not self._posterior:
            return
        own = self._diagnostics
        names = list(own.series)
        kept = [
            *names[:_MOST_SENSITIVITIES],
            *(n for n in names[_MOST_SENSITIVITIES:] if n in own.scales),
        ]
        if (table := own.sensitivity(kept[: 2 * _MOST_SENSITIVITIES])) is None:
            raise BayesfoundError("It needs the priors and 100 draws.")
        self.findings.append(own.check_sensitivity(table))
        shown = table.assign(
            **{n: table[n].map("{:.3f}".format).replace("nan", "") for n in table.columns[:2]}
        )
        caption = (
            "How far each posterior moves when the priors or the likelihood are raised to a power "
            "near 1. Above 0.05 is sensitive, as is usual and harmless for a term's scale."
        )
        yield Rows.of(shown, caption)

    def map_against_mcmc(self) -> Blocks:
        if not self._posterior:
            return
        self.agreement = own = map_vs_mcmc(
            self._posterior._refit_mode(), self._posterior, self._data
        )
        yield Text(own.verdict)
        caption = (
            "Grey marks the differences that do not matter. Curves and predictions show a root "
            "mean square. Scales are shown and not judged, since they matter only through the rest."
        )
        yield Picture.of(plot_agreement(own), caption)
        worst = worst_rows(own.parameters, _COMPARED_PARAMETERS)
        yield Rows.of(worst.round({"shift": 2, "width_ratio": 2}))
        if len(own.scores):
            yield Rows.of(
                own.scores.round({"elpd_diff": 2, "dse": 2}), f"Scores on {own.scored_on}."
            )

    @cached_property
    def _summary(self) -> pd.DataFrame:
        return self.fit.summary()  # type: ignore[union-attr]

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        assert self._posterior
        return self._posterior._diagnostics()


def _pairs(lines: list[tuple[str, str]], name: str, column: str) -> Rows:
    table = pd.DataFrame(lines, columns=[name, column]).set_index(name)
    return Rows.of(table, is_numeric=False)


def _has_not_mixed(summary: pd.DataFrame) -> pd.Series:
    sizes = summary[["ess_bulk", "ess_tail"]].min(axis=1)
    return (summary["r_hat"] > GREATEST_R_HAT) | (sizes < LEAST_ESS)


def _p(value: float) -> str:
    return "" if np.isnan(value) else "< 0.0001" if value < 1e-4 else f"{value:.2g}"
