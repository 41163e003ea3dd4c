"""Examples as the explicit PyMC model sees them: a row per trial, on the features of all spaces."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.models.factors.draws import DrawLayout
from bayes_fmri.models.factors.inputs import Table
from bayes_fmri.models.factors.summary import tied_codes


@dataclass
class TrialRows:
    """Rows, and the units whose factor values they have."""

    values: Array  # (n_trials, n_features) NaN where missing, and on other subjects' own voxels
    numbers: Array  # (n_trials,) among the rows that were passed, one table after another
    domain: Array  # (n_trials,)
    unit: Array  # (n_trials,)
    codes: Array  # (n_trials, n_targets) zero without a target
    switches: Array  # (n_trials, n_free)
    scales: Array  # (n_trials, 1)
    group: Array  # (n_units,)
    labelled: Array  # (n_units,)
    whitened: Array  # (n_units, n_targets) the codes, in units of the target's noise

    @classmethod
    def place(cls, layout: DrawLayout, tables: list[Table], positions: Array) -> "TrialRows":
        """Lay out ``tables``, whose domains are at ``positions`` in the model."""
        model = layout.model
        ties, known, deviations = tied_codes(model, tables, positions)
        unit, group = np.concatenate(ties.units), np.zeros(ties.n_units, int)
        values, start = np.full((len(unit), layout.spans[-1].stop), np.nan), 0
        for table, units in zip(tables, ties.units, strict=True):
            s = model.domains[positions[table.domain[0]]].space
            columns = np.flatnonzero(model.spaces[s].voxels.varying)[layout.voxels[s]]
            values[start : start + len(units), layout.spans[s]] = table.rows[:, columns]
            group[units], start = model.spaces[s].group, start + len(units)
        # A trial with none of these features is no observation, and would break az.loo.
        kept = np.flatnonzero(~np.isnan(values).all(axis=1))
        domain = positions[np.concatenate([table.domain for table in tables])][kept]
        codes = np.nan_to_num(known)
        return cls(
            values[kept],
            kept,
            domain,
            unit[kept],
            (codes[unit] + np.concatenate(deviations))[kept],
            model.activity(every=True)[domain, model.n_targets :].astype(float),
            np.array([each.scale for each in model.domains])[domain, None],
            group,
            ~np.isnan(known[:, 0]),
            np.linalg.solve(layout.target_roots()[group], codes[:, :, None])[:, :, 0],
        )

    def coords(self) -> dict[str, Any]:
        """The labels of the dims that the examples add."""
        return {"unit": np.arange(len(self.group)), "labelled": np.flatnonzero(self.labelled)}
