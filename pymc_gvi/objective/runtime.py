"""Process settings that hold while a fit runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from threading import Lock

import numpy as np
import pytensor
from threadpoolctl import ThreadpoolController

from pymc_gvi.compat import TRANSIENT_FLAGS

_blas, _lock, _undo, _holders = Lock(), Lock(), ExitStack(), 0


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

    The last thread to leave puts back the flags that the first one found. PyTensor
    changes those for a moment as it builds a graph, and threads that overlap undo that in the wrong
    order, which would leave the process without its compiler.
    """
    global _holders
    with _lock:
        if not _holders:
            flags = {name: getattr(pytensor.config, name) for name in TRANSIENT_FLAGS}
            _undo.enter_context(pytensor.config.change_flags(**flags | {"traceback__limit": 0}))
        _holders += 1
    try:
        with _one_blas_thread():
            yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _undo.close()
