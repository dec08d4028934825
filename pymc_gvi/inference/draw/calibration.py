"""Give draws the sandwich spread, and record that this was done."""

import json

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inference.draw import sandwich
from pymc_gvi.inference.fit import Draws, Fit
from pymc_gvi.inference.runtime import untimed
from pymc_gvi.inputs import as_pandas
from pymc_gvi.verdict import Finding


def clusters_of(fit: Fit) -> sandwich.Clusters | None:
    """Check the argument ``calibrate``, and return the cluster of each row if it has labels."""
    calibrate = as_pandas(fit.request.calibrate)
    if isinstance(calibrate, dict) and not calibrate:
        raise GVIError(
            "This fit was calibrated by clusters, whose labels its format did not save. Pass them "
            "again as calibrate=, or pass calibrate=False."
        )
    if isinstance(calibrate, str) or not (np.ndim(calibrate) or isinstance(calibrate, bool | dict)):
        raise GVIError(f"calibrate must be True, False or a label for each row, got {calibrate!r}.")
    names = list(fit.graph.observations)
    is_by_row = calibrate is True or fit.problem.partitions or not names
    clusters = None if is_by_row else fit.graph.codes("calibrate", calibrate, names)
    sandwich.check(fit, clusters)
    return clusters


@untimed()
def calibrate(fit: Fit, rng: np.random.Generator) -> Fit:
    assert fit.draws is not None
    if fit.verdict.is_broken:
        return fit
    draws, thetas, clusters = fit.draws, fit.draws.thetas, clusters_of(fit)
    found = sandwich.estimate(fit, thetas, clusters)
    labels, unit = list(map(fit.graph.label_at, found.columns)), "cluster" if clusters else "row"
    attributes = {
        "calibrated": f"by {unit}" + ", allowing for time" * bool(np.max(found.by_time) > 1),
        "sandwich_ratios": json.dumps(sandwich.by_label(fit, found, found.ratios).to_dict()),
    }
    weak = [x for x, n in zip(labels, found.freedom, strict=True) if n < sandwich.MIN_FREEDOM]
    warning = Finding(
        "weak_calibration",
        f"The calibrated spread of {quoted(weak[:5])} is unreliable, since it rests on fewer than "
        f"{sandwich.MIN_FREEDOM} {unit}s. It was not made narrower.",
        "Pool rare categories, or model the dependence with group effects.",
        "".join(weak[:1]),
    )
    findings, attributes = draws.findings + (warning,) * bool(weak), draws.attributes | attributes
    return fit.but(draws=Draws(thetas, draws.stats, attributes, findings, found.mapped(thetas)))
