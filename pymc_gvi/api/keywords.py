"""Read the keywords of ``pm.sample``."""

from collections.abc import Mapping
from typing import Any

from pymc_gvi.errors import GVIError, quoted

#: They tune NUTS or its processes, and change nothing about a posterior.
OF_NUTS = {
    *("tune", "target_accept", "max_treedepth", "init", "n_init", "jitter_max_retries", "nuts"),
    *("nuts_sampler", "nuts_sampler_kwargs", "discard_tuned_samples", "keep_warning_stat"),
    *("cores", "blas_cores", "mp_ctx", "compile_kwargs", "compute_convergence_checks"),
    "progressbar_theme",
}
#: They are refused unless they have these values.
UNSUPPORTED = {"step": None, "trace": None, "callback": None, "return_inferencedata": True}
IDATA_KWARGS = ("log_likelihood", "include_transformed", "dims", "coords", "save_warmup")


def as_choices(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Mapping]]:
    """Return the arguments under GVI's own names, and the ``dims`` and ``coords`` to add."""
    if refused := [x for x, usual in UNSUPPORTED.items() if options.get(x, usual) is not usual]:
        raise GVIError(
            f"GVI cannot honour {quoted(refused)} of pm.sample: it has no step methods, and "
            "returns ArviZ data. Leave that out, or use pm.sample itself."
        )
    choices = {name: x for name, x in options.items() if name not in {*OF_NUTS, *UNSUPPORTED}}
    if "chains" in choices and choices["chains"] is None:
        del choices["chains"]
    if initvals := choices.pop("initvals", None):
        if choices.get("start") or not isinstance(initvals, Mapping):
            raise GVIError("GVI takes one dict of initial values, as initvals= or as start=.")
        choices["start"] = initvals
    asked = choices.pop("idata_kwargs", None) or {}
    if unknown := [name for name in asked if name not in IDATA_KWARGS and asked[name]]:
        raise GVIError(
            f"idata_kwargs has {quoted(unknown)}, and GVI honours {quoted(IDATA_KWARGS)}. Leave "
            "that out. pm.stats.compute_log_prior adds the log prior afterwards."
        )
    choices |= {name: True for name in IDATA_KWARGS[:2] if asked.get(name)}
    return choices, {name: asked.get(name) or {} for name in ("dims", "coords")}
