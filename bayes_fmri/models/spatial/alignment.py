"""Checking that the columns of X are the nodes of the graph, in order."""

import numpy as np
import pandas as pd

from bayes_fmri.data.graph import Graph
from bayes_fmri.data.parcels import Parcels


def check_alignment(spatial: object, X: object, n_features: int) -> None:
    """Raise unless ``spatial`` has a node for each feature and no label of X says otherwise."""
    if not isinstance(spatial, Graph | Parcels):
        raise TypeError(
            f"spatial must be a Graph or Parcels, not {type(spatial).__name__}. Build one with "
            "Graph.from_mask, from_coords, from_mesh or from_adjacency."
        )
    if len(spatial) != n_features:
        raise ValueError(
            f"The spatial graph has {len(spatial):,} nodes but X has {n_features:,} features. "
            "Build it from the mask that X was read with. If features were selected first, as in "
            "a Pipeline, drop that step or pass spatial=graph.subgraph(selected)."
        )
    if not isinstance(X, pd.DataFrame):
        return
    found, expected = _labels(spatial.graph if isinstance(spatial, Parcels) else spatial, X.columns)
    if (wrong := np.flatnonzero(found != expected)).size:
        raise ValueError(
            f"Column {wrong[0]} of X is {found[wrong[0]]}, but that node of the spatial graph is "
            f"{expected[wrong[0]]}. The columns were reordered or come from another mask: "
            "restore their order, or pass spatial=graph.subgraph(order) with X as an array."
        )


def _labels(graph: Graph | None, columns: pd.Index) -> tuple[pd.Index, pd.Index]:
    """The columns' labels, and what they would be in the graph's order, where that can be told."""
    numbers = pd.RangeIndex(len(columns))
    if pd.api.types.is_integer_dtype(columns):
        return columns, numbers if numbers.isin(columns).all() else columns
    # scikit-learn's transformers name an array's columns x0, x1, ..., perhaps after a prefix.
    labels = columns.to_flat_index().astype(str).str.replace(r"^.*__", "", regex=True)
    if labels[0].startswith("x") and (generic := "x" + numbers.astype(str)).isin(labels).all():
        return labels, generic
    if graph and graph.voxels is not None and labels.str.fullmatch(r"\d+_\d+_\d+").all():
        return labels, pd.Index(["{}_{}_{}".format(*voxel) for voxel in graph.voxels.tolist()])
    return labels, labels
