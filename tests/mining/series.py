"""Seeded scans for the property tests, clean and awkward."""

import numpy as np

from bayes_fmri import Scans

HAZARDS = ("clean", "offset", "spike", "flat", "gaps", "censored", "copies", "tiny", "huge")


def awkward_scans(seed, hazard, n_regions=6, lengths=(70, 45, 58)):
    """Correlated, autocorrelated scans with one numerical ``hazard``."""
    rng = np.random.default_rng([seed, HAZARDS.index(hazard)])
    series, censor = [], []
    for length in lengths:
        noise = rng.standard_normal((length + 2, n_regions + 1))
        noise = noise[2:] + noise[1:-1] + noise[:-2]
        values = noise[:, 1:] + rng.uniform(0, 1.5, n_regions) * noise[:, :1]
        at = rng.integers(length - 20)
        if hazard == "offset":
            values = (values + 10_000).astype(np.float32)
        elif hazard == "spike":
            values[at, :3] = 1e12, 1e12, -1e12
        elif hazard == "flat":
            values[at : at + 20, :2], values[:, -1] = 0.1, 7.3
        elif hazard == "gaps":
            values[at : at + 3, 0], values[at + 15, 1], values[0, 2] = np.nan, np.inf, np.nan
        elif hazard == "copies":
            values[:, 1], values[at:, 2], values[:at, 3] = (
                values[:, 0],
                values[at:, 0],
                values[:at, 4],
            )
        values = values * {"tiny": 1e-100, "huge": 1e100}.get(hazard, 1)
        series.append(values)
        censor.append([at + 5, at + 6, length - 1] if hazard == "censored" else None)
    return Scans(series, censor=censor)


def ranked(table):
    """A table of groups as the twin lists them."""
    return list(zip(table["regions"], table["support"], strict=True))
