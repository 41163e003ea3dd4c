"""Which factors are common, which belong to a study and which to a subject."""

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.domains import Effects, Label, domain_names
from bayes_fmri.models.factors.model import FactorModel


def factor_names(model: FactorModel) -> Array:
    """Name every numbered factor: ``target 1``, ..., then ``factor 1``, ..."""
    targets = [f"target {k + 1}" for k in range(model.n_targets)]
    return np.array(targets + [f"factor {k + 1}" for k in range(model.n_factors - len(targets))])


def variance_shares(model: FactorModel) -> Array:
    """Each factor's share of a typical voxel's variance, (n_domains, n_factors); 0 where off."""
    shares = np.zeros((len(model.domains), model.n_factors))
    squares = [np.square(space.loadings.mean, dtype=float) for space in model.spaces]
    for row, domain in zip(shares, model.domains, strict=True):
        space, own = model.spaces[domain.space], squares[domain.space]
        total = domain.switches @ own + space.noise
        row[space.factors] = own @ (1 / total) / len(total)
    return np.asarray(shares * model.activity())


def sharing_table(model: FactorModel, effects: Effects, labels: list[Label]) -> pd.DataFrame:
    """Tabulate each active factor's scope, owner, domains and mean share of variance."""
    on, shares, names = model.activity(), variance_shares(model), domain_names(labels)
    rows = {}
    for k, name in enumerate(factor_names(model).tolist()):
        members = np.flatnonzero(on[:, k])
        if len(members):
            untied = k in model.slots and len(labels) > 1
            scope, owner = ("unidentified", None) if untied else _scope(on[:, k], effects, labels)
            domains = tuple(names[d] for d in members)
            rows[name] = scope, owner, len(members), shares[members, k].mean(), domains
    columns = ["scope", "owner", "n_domains", "variance_share", "domains"]
    index = pd.Index(list(rows), name="factor", dtype=str)
    return pd.DataFrame(list(rows.values()), index=index, columns=columns, dtype=object).astype(
        {"scope": str, "n_domains": int, "variance_share": float}
    )


def _scope(on: Array, effects: Effects, labels: list[Label]) -> tuple[str, object]:
    """Find the smallest level of any domain type that holds every domain where a factor is on."""
    if on.all():
        return "common", None
    holders = []
    for columns in effects.types:
        levels = effects.levels(labels, columns)
        inside = {level for level, active in zip(levels, on, strict=True) if active}
        size = levels.count(next(iter(inside)))
        if len(inside) == 1 and size < len(labels):
            holders.append((size, columns[-1], domain_names([*inside])[0]))
    # On a tie the later type wins: the only subject of a study counts as a subject.
    return min(reversed(holders), key=lambda each: each[0])[1:] if holders else ("partial", None)
