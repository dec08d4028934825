"""Give draws the sandwich spread, and record that this was done."""

import json
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_gvi.errors import GVIError, quoted
from pymc_gvi.inference.draw import calibratable, sandwich, scatter
from pymc_gvi.inference.fit import Draws, Fit
from pymc_gvi.inference.runtime import untimed
from pymc_gvi.inputs import as_pandas
from pymc_gvi.verdict import Finding

#: A row is a gross outlier if a power of 1.25 gives it less weight than this: 4.5 sds of a Normal.
GROSS = 0.09
#: The shift of a centre, in its calibrated sds and in its own errors, that is worth a warning.
OFF_CENTRE, STANDARD_ERRORS = 1.0, 3.0


def clusters_of(fit: Fit) -> calibratable.Clusters | None:
    """Check the argument ``calibrate``, and return the cluster of each row if it has labels."""
    calibrate = as_pandas(fit.request.calibrate)
    if isinstance(calibrate, dict) and not calibrate:
        raise GVIError(
            "This fit was calibrated by clusters, whose labels its format did not save. Pass them "
            "again as calibrate=, or pass calibrate=False."
        )
    if isinstance(calibrate, str) or not (np.ndim(calibrate) or isinstance(calibrate, bool | dict)):
        raise GVIError(
            f"calibrate must be 'auto', True, False or a label for each row, got {calibrate!r}."
        )
    names = list(fit.graph.observations)
    is_by_row = calibrate is True or fit.problem.partitions or not names
    clusters = None if is_by_row else fit.graph.codes("calibrate", calibrate, names)
    calibratable.check(fit, clusters)
    return clusters


@untimed()
def calibrate(fit: Fit, rng: np.random.Generator) -> Fit:
    assert fit.draws is not None
    if fit.verdict.is_broken:
        return fit
    clusters = clusters_of(fit)
    found = sandwich.estimate(fit, fit.draws.thetas, clusters)
    labels, unit = list(map(fit.graph.label_at, found.columns)), "cluster" if clusters else "row"
    weak = [x for x, n in zip(labels, found.freedom, strict=True) if n < sandwich.MIN_FREEDOM]
    warning = Finding(
        "weak_calibration",
        f"The calibrated spread of {quoted(weak[:5])} is unreliable, since it rests on fewer than "
        f"{sandwich.MIN_FREEDOM} {unit}s. It was not made narrower.",
        "Pool rare categories, or model the dependence with group effects.",
        "".join(weak[:1]),
    )
    mapped = found.mapped(fit.draws.thetas)
    findings = *[warning] * bool(weak), *_off_centre(fit, fit.draws.thetas, mapped, found.columns)
    return _recorded(fit, found, mapped, unit, findings)


@untimed()
def widen(fit: Fit, rng: np.random.Generator) -> Fit:
    """Calibrate if the intervals were found too narrow, but make none narrower."""
    assert fit.draws is not None
    said, thetas = fit.verdict.about("spread"), fit.draws.thetas
    if not said or not calibratable.is_automatic(fit):
        return fit
    many = sandwich.draws_for(fit, sandwich.DRAWS, rng)
    found = sandwich.estimate(fit, many)
    message = f"{said[0].message} They were widened to match."
    note = replace(said[0], kind="calibrated", message=message, remedy="")
    findings = note, *_off_centre(fit, many, found.widened(many), found.columns)
    return _recorded(fit, found, found.widened(thetas), "row", findings)


def _recorded(
    fit: Fit, found: sandwich.Sandwich, thetas: np.ndarray, unit: str, findings: tuple[Finding, ...]
) -> Fit:
    draws = fit.draws
    assert draws is not None
    attributes = {
        "calibrated": f"by {unit}" + ", allowing for time" * bool(np.max(found.by_time) > 1),
        "sandwich_ratios": json.dumps(sandwich.by_label(fit, found, found.ratios).to_dict()),
    }
    findings, attributes = draws.findings + findings, draws.attributes | attributes
    return fit.but(draws=Draws(draws.thetas, draws.stats, attributes, findings, thetas))


def _off_centre(
    fit: Fit, thetas: np.ndarray, wider: np.ndarray, columns: np.ndarray
) -> Iterator[Finding]:
    """Under a wrong likelihood, a robust loss also moves the centre, which no width mends.

    One Newton step shows where the log loss of all but the gross outliers would put it.
    """
    robust = [x for x in map(fit.data.__getitem__, fit.graph.observations) if x.loss.is_tailored]
    columns = np.setdiff1d(columns, calibratable.noise_scales(fit))
    if fit.verdict.about("fit") or not (robust and fit.verdict.about("spread") and columns.size):
        return
    centre, sums = thetas.mean(axis=0), np.zeros((2, len(columns)))
    sds = thetas[:, columns].std(axis=0)
    deviations = thetas - centre
    steps = deviations[:, columns].T @ deviations / len(thetas) / sds[:, None]
    for own in robust:
        rows = own.rows.sample(scatter.BATCH // len(steps) // 4, np.random.default_rng(0))
        weights = own.loss_weights(centre[None], rows.index).ravel()
        is_near = weights > GROSS ** (4 * (own.loss.power - 1))
        plain, pulls = (
            x.weight * scatter.differences(x, centre, steps, rows.index)[0]
            for x in (fit.problem.plain.data[own.name], own)
        )
        gaps = np.where(is_near, plain, 0) - pulls
        counts = rows.counts.repeat(len(weights) // len(rows))
        sums += [rows.scale * gaps @ counts, rows.scale**2 * gaps**2 @ counts]
    # Noise that is only wide moves the two centres apart by chance.
    is_real = sums[0] ** 2 > STANDARD_ERRORS**2 * sums[1]
    shifts = is_real * np.abs(sums[0]) * sds / wider[:, columns].std(axis=0)
    if shifts.max(initial=0) > OFF_CENTRE:
        name, size = fit.graph.label_at(columns[shifts.argmax()]), float(shifts.max())
        yield Finding(
            "off_centre",
            f"The rows scatter more than the likelihood allows, and the loss has discounted more "
            f"on one side. That moves {name!r} by {size:.1f} sds, so its interval may miss though "
            "it was widened.",
            f"To mend that, {calibratable.cure(fit)}.",
            name,
            size,
        )
