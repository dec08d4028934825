"""How often 90% intervals cover the true slope, and how far flipped labels move a classifier.

python examples/benchmarks/intervals.py [--sets 500]
"""

import argparse
import logging
import warnings

import numpy as np
import pymc as pm
from scipy import special

import pymc_gvi as gvi

ROWS, OUTLIERS = 200, 20


def normal(rng, dirty):
    x = rng.uniform(-2, 2, ROWS)
    y = 1 + 2 * x + rng.normal(size=ROWS)
    y[rng.choice(np.flatnonzero(x > 0), OUTLIERS, replace=False)] += 10 * dirty
    with pm.Model() as model:
        b = pm.Normal("b", 0, 10, shape=2)
        pm.Normal("y", b[0] + b[1] * x, pm.HalfNormal("sigma", 5), observed=y)
    return model, 2.0


def poisson(rng, dirty):
    x = rng.uniform(-1, 1, ROWS)
    y = rng.poisson(np.exp(1.5 + 0.7 * x))
    y[rng.choice(ROWS, OUTLIERS, replace=False)] += 30 * dirty
    with pm.Model() as model:
        b = pm.Normal("b", 0, 5, shape=2)
        pm.Poisson("y", pm.math.exp(b[0] + b[1] * x), observed=y)
    return model, 0.7


def coefficients(model, loss, seed):
    """Return draws of ``b``, and whether the fit warned."""
    approx = gvi.fit(model=model, loss=loss, random_seed=seed, progressbar=False)
    draws = approx.sample(4000).posterior["b"].to_numpy()[0]
    return draws, not approx.converged


def coverage(simulate, dirty, loss, sets):
    results = []
    for seed in range(sets):
        model, truth = simulate(np.random.default_rng(seed), dirty)
        draws, warned = coefficients(model, loss, seed)
        low, high = np.quantile(draws[:, 1], [0.05, 0.95])
        results.append([low < truth < high, high - low, warned])
    covered, width, warned = np.mean(results, axis=0)
    data = "outliers" if dirty else "clean"
    print(
        f"{simulate.__name__:8} {data:9} {type(loss).__name__:9} covers {covered:6.1%}, "
        f"width {width:.3f}, warned {warned:.1%}",
        flush=True,
    )


def flipped_labels(sets):
    distances = []
    for seed in range(sets):
        rng = np.random.default_rng(seed)
        X = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 2))])
        logits = X @ [0, 2, -2]
        clean = rng.random(ROWS) < special.expit(logits)
        flipped = clean ^ (np.abs(logits) >= np.sort(np.abs(logits))[-10])
        means = []
        for y, loss in (
            (clean, gvi.LogLoss()),
            (flipped, gvi.LogLoss()),
            (flipped, gvi.BetaLoss(1.5)),
        ):
            with pm.Model() as model:
                pm.Bernoulli("y", logit_p=X @ pm.Normal("b", 0, 5, shape=3), observed=y)
            means.append(coefficients(model, loss, seed)[0].mean(axis=0))
        distances.append(np.linalg.norm(np.array(means[1:]) - means[0], axis=1))
    plain, robust = np.median(distances, axis=0)
    print(f"logistic: median distance to the clean fit {plain:.2f} (log), {robust:.2f} (beta 1.5)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", type=int, default=500)
    parser.add_argument("--only", choices=["normal", "poisson", "logistic"])
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.WARNING)
    warnings.simplefilter("ignore", gvi.ConvergenceWarning)  # they are counted instead
    if options.only in (None, "logistic"):
        flipped_labels(min(options.sets, 30))
    for simulate in (normal, poisson):
        if options.only in (None, simulate.__name__):
            coverage(simulate, True, gvi.BetaLoss(1.25), options.sets)
            coverage(simulate, False, gvi.BetaLoss(1.25), options.sets)
            coverage(simulate, True, gvi.LogLoss(), options.sets)
