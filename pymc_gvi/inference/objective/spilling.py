"""Let a Dask worker get back the memory of the partitions that it spills or drops.

A PyTensor graph is a reference cycle that holds its data, so only the garbage collector frees it.
That runs by the count of objects and not their size, and Dask pauses a full worker without it.
"""

import gc
import pickle
import weakref

import cloudpickle

from pymc_gvi.errors import import_extra
from pymc_gvi.inference.objective.scored import Scored

#: The share of a worker's memory that dead graphs may hold. A collection is too slow for each one.
DEAD_SHARE = 0.04

_dead_share = 0.0


def _share_of_worker(nbytes: int) -> float:
    """Return the share of its worker's memory that a running task needs for this many bytes."""
    distributed = import_extra("distributed", "dask")
    limit = distributed.get_worker().memory_manager.memory_limit
    return nbytes / (limit or distributed.system.MEMORY_LIMIT)


def release(share: float) -> None:
    """Note that graphs which hold this share of the worker's memory are no longer in use."""
    global _dead_share
    _dead_share += share
    if _dead_share > DEAD_SHARE:
        _dead_share = 0.0
        gc.collect()


class Partition:
    """What a worker keeps of a partition. It is in no cycle, so it ends when Dask lets it go."""

    def __init__(self, data: dict[str, Scored]) -> None:
        nbytes = sum(x.term.nbytes for x in data.values())
        self._hold(data, nbytes, _share_of_worker(nbytes))

    @property
    def data(self) -> dict[str, Scored]:
        return self._held[0]

    def _hold(self, data: dict[str, Scored], nbytes: int, share: float) -> None:
        self._held, self._nbytes, self._share = [data], nbytes, share
        # While a __del__ ran, Dask's weak cache would still hand the partition to other threads.
        weakref.finalize(self, _drop, self._held, share).atexit = False

    def __getstate__(self) -> tuple:
        # Dask would bring the arrays back at any offset, and PyTensor refuses unaligned ones.
        return pickle.PickleBuffer(cloudpickle.dumps(self.data)), self._nbytes, self._share

    def __setstate__(self, state: tuple) -> None:
        self._hold(pickle.loads(state[0]), *state[1:])

    def __sizeof__(self) -> int:
        # The model may hold the rows in one form, and its terms in another.
        return 2 * self._nbytes


def _drop(held: list[dict[str, Scored]], share: float) -> None:
    held.clear()
    release(share)
