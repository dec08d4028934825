"""Stand in for ``pm.sample``, so that any library that calls it fits by GVI."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest import mock

import pymc as pm

from pymc_gvi.api.bambi_models import in_pymc_terms, is_bambi
from pymc_gvi.api.drawing import of_the_request, sample_quietly
from pymc_gvi.api.storage.findings import findings_of
from pymc_gvi.compat import ArviZData
from pymc_gvi.inference.request import Request
from pymc_gvi.verdict import Finding, warn_of_each


@contextmanager
def as_sampler(**choices: Any) -> Iterator[None]:
    """Make ``pm.sample`` fit by GVI inside a ``with`` block, whoever calls it.

    Bambi, pymc-marketing, pymc-extras and CausalPy then keep their own ``fit`` and all that follows
    it. The change holds for every thread, and is undone however the block ends.

    Parameters
    ----------
    **choices
        Any arguments of :func:`sample`. They override those that ``pm.sample`` is given.

    Warns
    -----
    ConvergenceWarning
        On leaving the block, since some libraries hide the warnings of their sampler.
    """
    Request().but(**of_the_request(choices))
    findings: list[Finding] = []

    @wraps(pm.sample)
    def sample(draws: int = 1000, **options: Any) -> ArviZData:
        options.pop("backend", None)  # It names the compiler of NUTS.
        options = {"draws": draws, "correct": "auto", "calibrate": "auto"} | options | choices
        bambi = _calling_bambi(sys._getframe(1).f_locals.get("self"))
        idata = sample_quietly(options | {"model": bambi or options.get("model")})
        findings.extend(findings_of(idata))
        # Bambi goes on to turn the intercept of its centred predictors into that of the raw ones.
        return in_pymc_terms(idata, bambi)[0] if bambi else idata

    with ExitStack() as stack:
        for module in (pm, pm.sampling, pm.sampling.mcmc):
            stack.enter_context(mock.patch.object(module, "sample", sample))
        yield
    warn_of_each(findings, stacklevel=3)


def _calling_bambi(caller: Any) -> Any:
    """Return the Bambi model whose backend this is, so that it is read as ``model=`` would be."""
    return model if is_bambi(model := getattr(caller, "spec", None)) else None
