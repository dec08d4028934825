"""Process settings that hold while a fit runs."""

import gc
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from time import monotonic
from typing import Any, TypeVar

import numpy as np
import pytensor
from threadpoolctl import ThreadpoolController

from pymc_gvi.compat import TRANSIENT_FLAGS
from pymc_gvi.errors import GVIError, check_number

#: About as many objects as the graphs of a small fit have.
YOUNG_OBJECTS = 200_000

_blas, _lock, _undo, _holders = Lock(), Lock(), ExitStack(), 0
#: When the present call has to end. It is None unless the call can return what there is.
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


class TimeUp(BaseException):
    """Stops the work when its time limit has passed, as Ctrl-C does."""


@contextmanager
def stoppable(time_limit: float | None = None) -> Iterator[None]:
    """Mark a call that returns what there is when it is stopped. Elsewhere, Ctrl-C is raised."""
    if time_limit is not None:
        check_number("time_limit, in seconds,", time_limit)
    token = _deadline.set(monotonic() + (time_limit or np.inf))
    try:
        yield
    finally:
        _deadline.reset(token)


def stops() -> tuple[type[BaseException], ...]:
    """Return what the work may catch, in order to return what there is."""
    return () if _deadline.get() is None else (KeyboardInterrupt, TimeUp)


def why_stopped(stop: BaseException) -> tuple[str, str]:
    """Return a finding's kind and words. What remains of the call has no limit."""
    _deadline.set(np.inf)
    is_late = isinstance(stop, TimeUp)
    return ("time_limit", "stopped at the time limit") if is_late else ("unfinished", "interrupted")


def seconds_left() -> float:
    return (_deadline.get() or np.inf) - monotonic()


def check_time() -> None:
    if seconds_left() < 0:
        raise TimeUp


@contextmanager
def preparing() -> Iterator[None]:
    """Refuse if the time ends before there is a fit. A small model is always given its second."""
    started, deadline = monotonic(), _deadline.get()
    _deadline.set(deadline and max(deadline, started + 1))
    try:
        yield
    except TimeUp:
        raise GVIError(
            "The time_limit passed while the model was being read, before there was any fit. Raise "
            "it, or join observed variables of one kind into one, which is read much sooner."
        ) from None
    finally:
        # Writing the result takes about half as long as reading the model did.
        _deadline.set(deadline and deadline - (monotonic() - started) / 2)


@contextmanager
def untimed() -> Iterator[None]:
    """Let the work that hands a result over run to its end."""
    token = _deadline.set(None)
    try:
        yield
    finally:
        _deadline.reset(token)


@cache
def _controller() -> ThreadpoolController:
    # Once it has freed a block this large, glibc stops returning smaller ones to the system.
    # Otherwise every temporary array costs page faults.
    np.empty(2**21 + 2**20)
    return ThreadpoolController()


@contextmanager
def _one_blas_thread() -> Iterator[None]:
    """Only the thread that set a limit can lift it, so a fit that overlaps another sets none."""
    with ExitStack() as stack:
        if _blas.acquire(blocking=False):
            stack.callback(_blas.release)
            stack.enter_context(_controller().limit(limits=1))
        yield


@contextmanager
def fit_settings() -> Iterator[None]:
    """Keep BLAS to one thread, since the chunks of a term run on threads of their own.

    PyTensor also stops storing a traceback with each new variable, which slows building graphs.
    Python collects garbage less often, or every fit's graphs would set off a scan of all objects.

    The last thread to leave puts back the flags that the first one found. PyTensor
    changes those for a moment as it builds a graph, and threads that overlap undo that in the wrong
    order, which would leave the process without its compiler.
    """
    global _holders
    with _lock:
        if not _holders:
            flags = {name: getattr(pytensor.config, name) for name in TRANSIENT_FLAGS}
            _undo.enter_context(pytensor.config.change_flags(**flags | {"traceback__limit": 0}))
            youngest, *older = gc.get_threshold()
            _undo.callback(gc.set_threshold, youngest, *older)
            gc.set_threshold(youngest and max(youngest, YOUNG_OBJECTS), *older)
        _holders += 1
    try:
        with _one_blas_thread():
            yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()


Result = TypeVar("Result")


def finish(steps: Generator[Any, None, Result], tick: Callable[[], None] = lambda: None) -> Result:
    """Take all the steps, with a call of ``tick`` after each, and return their result."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
        tick()


def relayed(
    steps: Generator[Any, None, Result], relay: Callable[[Any], Any]
) -> Generator[Any, None, Result]:
    """Yield what ``relay`` makes of each step, and return the steps' result."""
    while True:
        try:
            step = next(steps)
        except StopIteration as end:
            return end.value
        yield relay(step)
