"""Calibrate every engine and family, and print a Markdown table. It fails if any row does."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path

from cases import CASES
from faults import FAULTS
from ranks import calibrate, departures

# Of each quantity's band. Of some 500 right quantities, one falls outside in about 10% of runs.
PROB = 0.9998
ROWS = [(case, None) for case in CASES] + [(case, name) for name, (case, _) in FAULTS.items()]


def run_row(number, replicates, seed):
    case, fault = ROWS[number - 1]
    with FAULTS[fault][1] if fault else nullcontext():
        return calibrate(case, replicates, [seed, number])


def report(number, ranks):
    """Print one row, and return whether it came out as it should."""
    (case, fault), found = ROWS[number - 1], departures(ranks, PROB)
    covered, passes = ranks.apply(lambda own: own.between(0.05, 0.95)).mean(), found.max() <= 1
    verdicts = ("**missed**", "caught") if fault else ("passes", "**fails**")
    cells = [
        number,
        f"{case.engine}, broken: {fault}" if fault else case.engine,
        case.family,
        case.title,
        " and ".join(map(str, case.sizes)),
        len(found),
        f"{covered.min():.0%} to {covered.max():.0%}",
        f"{found.max():.2f}",
        verdicts[not passes],
    ]
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return passes != bool(fault)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, help="the rows to run; by default all")
    parser.add_argument("--replicates", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ranks", type=Path, help="a folder for each row's ranks, as CSV")
    options = parser.parse_args()
    numbers, results = options.rows or range(1, len(ROWS) + 1), []
    print("| | Engine | Family | Model | Rows | Quantities | 90% coverage | Departure | Result |")
    print("|---" * 9 + "|")
    # JAX's threads do not survive a fork.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        runs = {n: pool.submit(run_row, n, options.replicates, options.seed) for n in numbers}
        for number, run in runs.items():
            if error := run.exception():  # The other rows are too costly to lose with it.
                print(f"| {number} |" + " |" * 7 + f" **fails**: {error!r} |", flush=True)
            results.append(not error and report(number, run.result()))
            if options.ranks and not error:
                run.result().to_csv(options.ranks / f"{number}.csv", index=False)
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
