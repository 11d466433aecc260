"""Ordered, zero-heavy and censored responses: modes against R, and posteriors against NUTS."""

import os

import jax
from measure import cell, compare, measured, require_agreement, row, run_r, timed
from numpyro.infer import MCMC, NUTS
from workloads import ADDITIVE, other_family

import bayesfound as bf

ROWS, CHECKED_ROWS = 5000, 200
FAMILIES = "ordinal", "tweedie", "cox", "zero_inflated_negative_binomial"
NUTS_WARMUP, NUTS_DRAWS = 150, 100


def fitting(family, method):
    formulas, table = other_family(ROWS, family)
    seeds = iter(range(100))

    def work():
        if method == "map":
            bf.Model(formulas, table, family=family, priors="flat").map()
            return None
        return least_ess(
            bf.Model(formulas, table, family=family).sample(seed=next(seeds)).samples(True)
        )

    return work


def least_ess(draws):
    from arviz_stats.base import array_stats

    sites = [x for name, x in draws.items() if not name.startswith("z[") and x.size]
    return min(array_stats.ess(x, chain_axis=0, draw_axis=1).min() for x in sites)


def response_modes(options, folder):
    for family in FAMILIES:
        formulas, table = other_family(ROWS, family)
        fit = bf.Model(formulas, table, family=family, priors="flat").map()
        eta = fit.predict(table.head(CHECKED_ROWS), kind="link")
        (peer,) = run_r("family", table, formulas[0] if formulas[1:] else ADDITIVE, folder, family)
        gaps = (eta["estimate"] - eta["estimate"].mean() - peer.answer) / eta["sd"]
        require_agreement(peer, gaps.abs().max(), 4 if "bam" in peer.name else 0.5)
        compare(
            f"{family}, mode", measured("bayesfound", fitting, family, "map", repeats=3), [peer], 2
        )
        if formulas[1:]:
            compare(
                "Its whole posterior",
                measured("bayesfound", fitting, family, "sample", repeats=1),
                [peer],
                1,
            )


def response_posteriors(options, folder):
    """NUTS is too slow for a whole run. It is credited with a chain on each core and no warm-up."""
    for family in FAMILIES:
        ours = measured("bayesfound", fitting, family, "sample", repeats=1)
        ours, model = (
            ours._replace(ess=ours.answer),
            bf.Model(*other_family(ROWS, family), family=family),
        )
        with jax.enable_x64(True):
            mcmc = MCMC(
                NUTS(model.program),
                num_warmup=NUTS_WARMUP,
                num_samples=NUTS_DRAWS,
                progress_bar=False,
            )
            mcmc.warmup(jax.random.key(0))
            seconds, draws = timed(
                lambda mcmc=mcmc: (
                    mcmc.run(jax.random.key(1)),
                    jax.device_get(mcmc.get_samples(True)),
                )[1]
            )
        rate = os.process_cpu_count() * least_ess(draws) / seconds
        ratio = ours.ess / ours.second / rate
        row(
            f"{family}, posterior",
            cell(ours),
            f"NUTS: {rate:.2g} ESS/s",
            f"{ratio:,.0f}×",
            "50×",
            ratio >= 50,
        )
