"""Ctrl-C for work that Python cannot interrupt, such as a compilation or a large factorisation.

Only the main thread hears a signal, and only between native calls. So it hands such work to another
thread and waits. On Ctrl-C it raises at once, and each thread that is busy with the work raises
too, as soon as its own native call returns.
"""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache, wraps
from typing import Any

import jax

_POLL_SECONDS = 0.1
_UNWINDING_SECONDS = 0.2
_current: ContextVar[Work | None] = ContextVar("work", default=None)


class Work:
    """The threads that are busy with one call, which stop together.

    It takes no lock, because an exception that arrives just after one is taken can leave it held.
    """

    def __init__(self) -> None:
        self._threads: set[int] = set()
        self._is_stopped = self._is_stopping = False

    @classmethod
    def current(cls) -> Work:
        """Return the work that this thread is a part of, or new work."""
        return _current.get() or cls()

    def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        thread, token = threading.get_ident(), _current.set(self)
        try:
            self._threads.add(thread)
            if self._is_stopped:
                raise KeyboardInterrupt
            return function(*arguments)
        finally:
            _current.reset(token)
            self._threads.discard(thread)
            while self._is_stopping:  # An exception on its way must not meet the next task.
                time.sleep(0.001)

    def stop(self, tasks: Iterable[Future[Any]]) -> None:
        """Raise KeyboardInterrupt in each thread, and give the tasks a moment to clean up."""
        running = [task for task in tasks if not task.cancel()]
        if not self._is_stopped:
            try:
                self._is_stopping = self._is_stopped = True
                for thread in self._threads - {threading.get_ident()}:
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(
                        ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
                    )
            finally:
                self._is_stopping = False
        wait(running, _UNWINDING_SECONDS)


def awaited[Result](task: Future[Result]) -> Result:
    """Return a task's result. A wait with no limit would miss a signal that another thread took."""
    while not task.done():
        with suppress(TimeoutError):
            task.exception(_POLL_SECONDS)
    return task.result()


def interruptible[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Make Ctrl-C stop a function at once. It should not warn: the user's frame is out of sight."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        # JAX keeps these for each thread.
        settings = jax.enable_x64, jax.default_device, jax.numpy_rank_promotion
        x64, device, promotion = (setting(setting.value) for setting in settings)

        def run() -> Result:
            with x64, device, promotion:
                return function(*args, **kwargs)

        work, tasks = Work(), []
        try:
            tasks.append(_deputy(os.getpid()).submit(copy_context().run, work.run, run))
            return awaited(tasks[0])
        except BaseException:  # A signal's handler may raise anything, as a timeout's does.
            work.stop(tasks)
            raise

    return call


@cache
def _deputy(process: int) -> ThreadPoolExecutor:
    """With one thread, a call waits for what is left of a stopped one, whose state it may share."""
    return ThreadPoolExecutor(1, "bayesfound-call")
