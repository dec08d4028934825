"""Find a divergence that leaves a variable surer than its data and its prior together allow."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from pymc_gvi.inference.draw.accuracy import MAX_ERROR
from pymc_gvi.inference.fit import Fit
from pymc_gvi.verdict import Finding


def too_sure(fit: Fit) -> Iterator[Finding]:
    """Under the ordinary posterior, a coordinate's covariance with its own gradient is 1 (Stein).

    Under q it is about q's variance over that posterior's, wherever q has moved to.
    """
    problem = fit.problem
    columns = np.concatenate([np.arange(0), *(x.index for x in fit.objective.blocks)])
    columns = np.arange(problem.family.size) if fit.target.temperature < 1 else columns
    if not columns.size or problem.has_one_start:
        return
    count = int(np.clip(1e8 // fit.cost, 64, 2048))
    thetas = fit.draw(fit.noise(np.random.default_rng(0), count))
    slopes = replace(fit.target, temperature=1.0).energy(thetas, "only")[1]
    products = ((thetas - thetas.mean(axis=0)) * (slopes - slopes.mean(axis=0)))[:, columns]
    shares = products.mean(axis=0)
    at_most = shares + 3 * products.std(axis=0) / np.sqrt(len(thetas))
    if at_most[worst := int(np.nan_to_num(at_most, nan=1).argmin())] < np.exp(-MAX_ERROR):
        name, ratio = fit.graph.label_at(columns[worst]), np.sqrt(max(shares[worst], 0))
        yield Finding(
            "too_sure",
            f"The divergence leaves {name!r} surer than its data and its prior together allow: its "
            f"sd is {ratio:.0%} of what they support.",
            "To let a prior give way without that, use divergence=Doubt().",
            name,
            ratio,
        )
