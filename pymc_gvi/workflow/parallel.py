"""Run many refits, here or on a Dask cluster, and report on them."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pymc.util import RandomState

from pymc_gvi.compat import as_generator
from pymc_gvi.errors import ConvergenceWarning, GVIError, import_extra
from pymc_gvi.inference.runtime import fit_settings


def check_client(client: Any) -> None:
    if client is not None and not isinstance(client, import_extra("distributed", "dask").Client):
        raise GVIError(f"client must be a dask.distributed.Client or None, got {client!r}.")


def run_each(function: Callable[[Any], Any], items: Sequence[Any], client: Any) -> list[Any]:
    if client is None:
        return [function(item) for item in items]
    return client.gather(client.map(partial(_on_worker, function), list(items), pure=False))


@fit_settings()
def _on_worker(function: Callable[[Any], Any], item: Any) -> Any:
    return function(item)


def shared_seed(random_seed: RandomState) -> int:
    """Return one seed for all the refits, so that they differ by their settings alone."""
    return int(as_generator(random_seed).integers(2**30))


def warn_of(problems: Mapping[str, Sequence[str]]) -> None:
    """Give one warning for all the refits that should not be trusted."""
    if failed := [label for label, messages in problems.items() if messages]:
        warnings.warn(
            f"Do not trust the fits at {', '.join(failed)}. At {failed[0]}: "
            f"{' '.join(problems[failed[0]])}",
            ConvergenceWarning,
            stacklevel=3,
        )
