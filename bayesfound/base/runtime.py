"""Precision, threads and progress for the numerical work, with the user's settings left alone."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, lru_cache, wraps
from typing import Any

import jax
import numpy as np
import scipy.linalg  # noqa: F401  Loads the BLAS that JAX's LAPACK calls use, so that it is found.
from threadpoolctl import ThreadpoolController
from tqdm.auto import tqdm

from bayesfound.base.arrays import Array
from bayesfound.base.interrupts import Work, awaited

CORES = os.process_cpu_count() or 1
PROGRESS_DELAY_SECONDS = 2.0
KERNEL_ROWS = 4096  # The row kernels always see this many, so that a new number compiles nothing.
# Narrower work is up to three times faster on one thread: NumPy and SciPy each have their own
# BLAS, and one's threads spin while the other's work.
_THREADED_BLAS_WIDTH = 2000
_KEPT_KERNELS = 12
_show_progress = ContextVar("show_progress", default=True)
_is_worker = ContextVar("is_worker", default=False)


def compiled[Result](
    function: Callable[..., Result], kept: int = _KEPT_KERNELS
) -> Callable[..., Result]:
    """Like `jax.jit`, which would keep megabytes of code for every shape that it ever met."""

    @lru_cache(kept)
    def kernel(_: object) -> Callable[..., Result]:
        return jax.jit(wraps(function)(lambda *arguments: function(*arguments)))

    @wraps(function)
    def call(*arguments: Any) -> Result:
        return kernel(signature(arguments))(*arguments)

    return call


def signature(tree: Any) -> tuple[object, ...]:
    """Return a key that is equal for pytrees of one structure and shape."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, *(getattr(leaf, "shape", ()) for leaf in leaves)


# Less overhead than jax.device_put, which shows on small models.
to_device = compiled(lambda arrays: arrays, 4 * _KEPT_KERNELS)


class _SerialBlas:
    """Hold BLAS to one thread while any caller is inside. The setting is process-wide."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callers = 0
        self._limit: Any = None

    def __enter__(self) -> None:
        with self._lock:
            if self._callers == 0:
                self._limit = _blas().limit(limits=1, user_api="blas")
            self._callers += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._callers -= 1
            if self._callers == 0:
                self._limit.restore_original_limits()


_blas = cache(ThreadpoolController)
_serial_blas = _SerialBlas()


@contextmanager
def computing(width: int, progress: bool = True) -> Iterator[None]:
    """Enter float64, with BLAS threads to suit matrices of this width."""
    blas = _serial_blas if width < _THREADED_BLAS_WIDTH else nullcontext()
    with jax.enable_x64(True), blas, nullcontext() if progress else quietly():
        yield


@contextmanager
def quietly() -> Iterator[None]:
    """Show no progress bar for the work inside."""
    with _show_progress.set(False):
        yield


class _Bar(tqdm):
    """tqdm's own lock spans processes, and is reported as leaked after an abrupt exit."""


_Bar.set_lock(threading.RLock())


def progress_bar(total: int | None, task: str | None) -> tqdm:
    """Return a bar on standard error that appears only if the work turns out to be long."""
    return _Bar(
        total=total,
        desc=task,
        delay=PROGRESS_DELAY_SECONDS,
        leave=False,
        disable=task is None or not _show_progress.get() or not _is_watched(sys.stderr),
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        if total
        else "{desc} {elapsed}",
    )


def _is_watched(stream: Any) -> bool:
    """Whether a stream leads to a terminal or a notebook, and not to a file or a pipe."""
    if type(stream).__module__.startswith("ipykernel."):
        return True
    try:
        return stream.isatty()
    except AttributeError, ValueError:  # There is no stream, or it is closed.
        return False


@contextmanager
def as_worker() -> Iterator[None]:
    """Work in float64, which a new thread lacks, and on one core, since others are as busy."""
    with _is_worker.set(True), jax.enable_x64(True), _serial_blas:
        yield


def in_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    task: str | None,
    count: int | None = None,
) -> Iterator[Result]:
    """Yield ``function(item)`` in order, computed in float64 on every core.

    Only a few items and results are held at once, so a consumer that folds them uses constant
    memory. `task` names the progress bar; None shows none. `count` is needed for an iterator.
    """
    count = len(items) if isinstance(items, Sized) else count
    work = Work.current()

    def run(item: Item) -> Result:
        with as_worker():
            return work.run(function, item)

    if count in (0, 1) or _is_worker.get():
        for item in items:
            with jax.enable_x64(True):
                result = function(item)
            yield result
        return
    pending: deque[Future[Result]] = deque()

    def oldest() -> Result:
        result = awaited(pending[0])
        pending.popleft()
        return result

    with _serial_blas, progress_bar(count, task) as bar:
        try:
            for item in items:
                pending.append(_pool(os.getpid()).submit(run, item))
                if len(pending) > 2 * CORES:
                    yield oldest()
                    bar.update()
            while pending:
                yield oldest()
                bar.update()
        except KeyboardInterrupt:
            work.stop(pending)
            pending.clear()
            raise
        finally:
            wait([each for each in pending if not each.cancel()])


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """New threads take milliseconds to spread over the cores. A forked process needs its own."""
    return ThreadPoolExecutor(CORES, "bayesfound")


def added[Result](left: Result, right: Result) -> Result:
    """Add two pytrees of numbers."""
    return jax.tree.map(np.add, left, right)


def slices(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def padded(values: Array, size: int) -> Array:
    """Repeat the last row up to `size` rows, so that a kernel sees one shape and compiles once."""
    if len(values) == size:
        return values
    return np.concatenate([values, np.repeat(values[-1:], size - len(values), axis=0)])
