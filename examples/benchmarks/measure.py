"""Clocks and memory gauges."""

import time

import numpy as np


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def typical(work, repeats=5):
    """Return the median seconds of calls after the first."""
    work()
    return float(np.median([timed(work)[0] for _ in range(repeats)]))


def peak_bytes():
    """Return this process's greatest resident memory, on Linux."""
    with open("/proc/self/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
