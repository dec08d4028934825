"""Draw from a fit, and return the draws as ArviZ data."""

from functools import partial

import numpy as np

from pymc_gvi.api.storage.writing import as_arviz, names_to_store
from pymc_gvi.compat import ArviZData
from pymc_gvi.inference.draw.request import Request
from pymc_gvi.inference.fit import Fit
from pymc_gvi.inference.locate.gaussian_fitter import finish
from pymc_gvi.inference.plan import drawing, run_stages
from pymc_gvi.inference.progress import progress_bar
from pymc_gvi.inference.runtime import fit_settings, untimed


def check_request(fit: Fit, request: Request) -> None:
    """Refuse draws that cannot be made or stored, before any work is done."""
    request.check(fit)
    names_to_store(fit, request)


@fit_settings()
def drawn(fit: Fit, request: Request, rng: np.random.Generator, progressbar: bool = False) -> Fit:
    """Return the fit with its draws, and with q's error if chains have measured that."""
    with progress_bar("Correcting", progressbar) as show:
        return finish(run_stages(drawing(request), fit, rng), partial(show, "by short chains"))


@fit_settings()
def draw(
    fit: Fit, request: Request, rng: np.random.Generator, progressbar: bool = False
) -> ArviZData:
    """The caller gives the warnings that the draws record."""
    check_request(fit, request)
    fit = drawn(fit, request, rng, progressbar)
    with untimed():
        return as_arviz(fit, request, rng)
