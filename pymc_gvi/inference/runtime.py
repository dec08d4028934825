"""Process settings that hold while a fit runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController


@cache
def _controller() -> ThreadpoolController:
    # Once it has freed a block this large, glibc stops returning smaller ones to the system.
    # Otherwise every temporary array costs page faults.
    np.empty(2**21 + 2**20)
    return ThreadpoolController()


@contextmanager
def own_threads() -> Iterator[None]:
    """Keep BLAS to one thread, since the chunks of a term run on threads of their own."""
    with _controller().limit(limits=1):
        yield
