"""Timing one piece of work in a process of its own, and printing the comparison. Linux only."""

import json
import multiprocessing
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

HERE = Path(__file__).parent


class Measured(NamedTuple):
    """Seconds for the first call and for later ones, and the bytes that they add at the peak."""

    name: str
    first: float
    second: float
    memory: float
    answer: Any = None
    ess: float = 1.0
    process: float = 0.0  # The peak of the whole process.


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def peak_bytes():
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))


def reset_peak():
    """Forget the peak so far, and return the bytes that are held now."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def measured(name, prepare, *arguments, repeats=5):
    """Call `prepare(*arguments)` in a new process, and time the function that it returns."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, name, prepare, arguments, repeats).result()


def _measure(name, prepare, arguments, repeats):
    warnings.simplefilter("ignore")
    work = prepare(*arguments)
    before = reset_peak()
    first, answer = timed(work)
    peak = peak_bytes()
    second = np.median([timed(work)[0] for _ in range(repeats)]) if repeats else first
    return Measured(name, first, second, peak - before, answer, process=peak)


def run_json(*command, env=None):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, env=env)
    if done.returncode:
        sys.exit(f"{command[1]} failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout.strip().splitlines()[-1])


def run_r(task, table, formula, folder, family="gaussian"):
    table.to_csv(folder / "table.csv", index=False)
    found = run_json("Rscript", HERE / "peers.R", task, folder / "table.csv", formula, family)
    return [Measured(**each) for each in found]


def mcycle(folder):
    run_json("Rscript", HERE / "peers.R", "mcycle", folder / "mcycle.csv")
    return folder / "mcycle.csv"


def require_agreement(peer, gap, most):
    print(f"  {peer.name} differs by {gap:.2g}; the most allowed is {most:g}", file=sys.stderr)
    if not gap <= most:
        sys.exit(f"{peer.name} and bayesfound disagree.")


def cell(each):
    ess = f", ESS {each.ess:,.0f}" if each.ess != 1 else ""
    return f"{_seconds(each.first)}, {_seconds(each.second)}, {each.memory / 1e6:,.0f} MB{ess}"


def compare(label, ours, peers, target):
    """Print a row of the Markdown table, against the best peer; the others go to standard error."""
    for peer in peers:
        print(f"  {peer.name}: {cell(peer)}", file=sys.stderr)
    best = max(peers, key=lambda peer: peer.ess / peer.second)
    ratio = (ours.ess / ours.second) / (best.ess / best.second)
    shown = f"{ratio:,.{0 if ratio >= 10 else 1 if ratio >= 3 else 2}f}×"
    row(label, cell(ours), f"{best.name}: {cell(best)}", shown, f"{target}×", ratio >= target)


def row(label, ours, peer, result, target, is_met):
    print(
        f"| {label} | {ours} | {peer} | {result} | {target}{', missed' * (not is_met)} |",
        flush=True,
    )


def _seconds(seconds):
    return f"{1e3 * seconds:.2g} ms" if seconds < 0.0995 else f"{seconds:.{2 + (seconds > 99)}g} s"
