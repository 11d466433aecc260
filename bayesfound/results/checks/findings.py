"""What a check finds, and the collection that `check()` returns."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from bayesfound.inference.samplers.draws import GREATEST_R_HAT, LEAST_ESS, Mixing
from bayesfound.results.checks.residuals import Residuals

# A fit faces about ten tests, and one sound fit in a hundred may then be doubted.
LEVEL = 1e-3


@dataclass(frozen=True)
class Finding:
    """`measured` is what was seen. A check that failed has a `problem` and its `remedy`."""

    check: str
    measured: str
    p: float = math.nan
    problem: str = ""
    remedy: str = ""

    def failing(self, has_failed: object, problem: str, remedy: str) -> "Finding":
        return Finding(self.check, self.measured, self.p, problem, remedy) if has_failed else self


class Checks:
    """The outcome of ``fit.check()``. It is true if every check passed."""

    def __init__(self, findings: Sequence[Finding], residuals: Residuals | None) -> None:
        self.findings, self.examined = tuple(findings), residuals

    @property
    def problems(self) -> tuple[str, ...]:
        """Each failed check's problem, with its remedy."""
        return tuple(f"{each.problem} {each.remedy}" for each in self.findings if each.problem)

    @property
    def passed(self) -> bool:
        return not self.problems

    @property
    def table(self) -> pd.DataFrame:
        """A row for each check: whether it `passed`, what it `measured`, and its p-value."""
        rows = [(each.check, not each.problem, each.measured, each.p) for each in self.findings]
        return pd.DataFrame(rows, columns=["check", "passed", "measured", "p"]).set_index("check")

    @property
    def residuals(self) -> pd.DataFrame:
        """Each observation's `fitted` mean, and a `residual` that should be standard normal."""
        if self.examined is None:
            return pd.DataFrame(columns=["fitted", "residual"], dtype=float)
        own = self.examined
        return pd.DataFrame({"fitted": own.level, "residual": own.normal}, own.table.index)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        width = max((len(each.check) for each in self.findings), default=0)
        lines = [
            f"{'FAILED' if each.problem else 'ok':<8}{each.check:<{width}}  {each.measured}"
            + ("" if math.isnan(each.p) else f" (p = {each.p:.2g})")
            for each in self.findings
        ]
        notes = [textwrap.fill(text, 100) for text in self.problems] or ["Every check passed."]
        return "\n\n".join(["\n".join(lines), *notes])


def check_mixing(mixing: Mixing) -> list[Finding]:
    reshape = "use tighter priors on scales, or remove terms that duplicate each other"
    return [
        Finding("R-hat", f"at most {mixing.r_hat:.3f}").failing(
            mixing.r_hat > GREATEST_R_HAT,
            f"The chains have not mixed: R-hat is {mixing.r_hat:.3f} for {mixing.r_hat_of}, and "
            f"should be at most {GREATEST_R_HAT}.",
            f"Take more draws, and with NUTS a longer warm-up. If that does not help, {reshape}.",
        ),
        Finding("ESS", f"at least {mixing.ess:,.0f} of {mixing.total:,} draws").failing(
            mixing.ess < LEAST_ESS,
            f"There are too few effective draws: {mixing.ess:.0f} for {mixing.ess_of}, where "
            f"there should be {LEAST_ESS}.",
            "Take more draws.",
        ),
        Finding("divergences", f"{mixing.divergences:,}").failing(
            mixing.divergences,
            f"{mixing.divergences:,} of the transitions diverged, so part of the posterior may "
            "have been missed.",
            f"Raise target_accept to 0.999, {reshape}.",
        ),
    ]
