"""Groups of features that share a prior: the parcels of an atlas, or clusters of voxels."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.arguments import feature_positions
from bayes_fmri.data.graph import Graph

# Ward's merges are decided on this many random projections of the rows.
_SKETCH_ROWS = 64


@dataclass(frozen=True, eq=False, repr=False)
class Parcels:
    """A parcel for each column of ``X``. Pass it to a model as ``spatial=``.

    Build one with `from_labels`, `from_atlas` or `from_clustering`.

    Attributes
    ----------
    labels : ndarray of shape (n_features,), or None
        None until the parcels of `from_clustering` are learnt.
    graph : Graph or None
        Where the features lie, for clustering and for images.
    n_parcels : int

    Examples
    --------
    >>> Parcels.from_labels(["V1", "V1", "V2"])
    Parcels(features=3, parcels=2)
    """

    labels: Array | None
    graph: Graph | None
    n_parcels: int

    @classmethod
    def from_labels(cls, labels: Any, graph: Graph | None = None) -> Parcels:
        """Use one label per feature: numbers or names. ``graph`` lets maps become images."""
        if np.ndim(labels) != 1 or not len(labels):
            raise ValueError(f"Expected one label per feature; got shape {np.shape(labels)}.")
        if pd.isna(list(labels)).any():
            raise ValueError("Some features have no parcel label. Give them a parcel of their own.")
        if graph is not None and len(graph) != len(labels):
            raise ValueError(f"There are {len(labels):,} labels for {len(graph):,} nodes.")
        values = np.array(list(labels))
        return cls(values, graph, len(np.unique(values)))

    @classmethod
    def from_atlas(cls, atlas: Any, mask: Any) -> Parcels:
        """Read each voxel's parcel from a label image, resampled to the mask by nearest voxel.

        Voxels of the mask that the atlas leaves at 0 form one further parcel.
        """
        from nilearn.image import load_img, resample_to_img

        graph = Graph.from_mask(mask)
        atlas = load_img(atlas, wildcards=False)
        if np.prod(atlas.shape[3:]) > 1 or (np.nan_to_num(atlas.get_fdata()) % 1).any():
            raise ValueError("The atlas must be one volume of whole numbers, not probabilities.")
        inside = graph.to_image(np.ones(len(graph)))
        volume = resample_to_img(atlas, inside, interpolation="nearest").get_fdata()
        labels = np.nan_to_num(volume[inside.get_fdata() > 0]).astype(int).ravel()
        if not labels.any():
            raise ValueError("The atlas labels no voxel of the mask. Are they in the same space?")
        return cls.from_labels(labels, graph)

    @classmethod
    def from_clustering(cls, graph: Graph, n_parcels: int) -> Parcels:
        """Learn connected parcels from the rows that a model is first fitted on, by Ward's method.

        The labels ``y`` are not used. Each piece of the graph gets at least one parcel, and its
        share of the rest by size.
        """
        if not isinstance(n_parcels, Integral) or not 1 <= n_parcels <= len(graph):
            raise ValueError(
                f"n_parcels must be a whole number from 1 to {len(graph):,}, not {n_parcels!r}."
            )
        return cls(None, graph, int(n_parcels))

    def __len__(self) -> int:
        return len(self.codes if self.graph is None else self.graph)

    def __repr__(self) -> str:
        return f"Parcels(features={len(self)}, parcels={self.n_parcels})"

    @property
    def codes(self) -> Array:
        """Each feature's parcel, numbered from 0."""
        if self.labels is None:
            raise ValueError("These parcels are learnt at fit: see the model's spatial_.structure.")
        return np.unique(self.labels, return_inverse=True)[1]

    def learn(self, X: Array) -> Parcels:
        """Parcels clustered on ``X`` (examples x features), or these if they have labels."""
        if self.labels is not None or self.graph is None:
            return self
        from sklearn.cluster import AgglomerativeClustering

        if len(X) > _SKETCH_ROWS:
            sketch = np.random.default_rng(0).standard_normal((_SKETCH_ROWS, len(X)))
            X = (sketch - sketch.mean(axis=1, keepdims=True)) @ X
        else:
            X = X - X.mean(axis=0) if len(X) > 1 else X
        n_pieces, piece = connected_components(self.graph.adjacency, directed=False)
        sizes = np.bincount(piece)
        spare = max(self.n_parcels - n_pieces, 0) / max(len(piece) - n_pieces, 1)
        shares = 1 + np.diff(np.round(spare * np.cumsum(sizes - 1)), prepend=0).astype(int)
        labels = (np.cumsum(shares) - shares)[piece]
        for number in np.flatnonzero(shares > 1):
            (nodes,) = np.nonzero(piece == number)
            joined = self.graph.subgraph(nodes).adjacency
            ward = AgglomerativeClustering(shares[number], connectivity=joined)
            labels[nodes] += ward.fit_predict(X[:, nodes].T)
        return self.from_labels(labels, self.graph)

    def subgraph(self, features: Any) -> Parcels:
        """The parcels of ``X[:, features]``, for positions or a boolean mask of the features."""
        nodes = feature_positions(features, len(self))
        graph = None if self.graph is None else self.graph.subgraph(nodes)
        if self.labels is None:
            return Parcels(None, graph, min(self.n_parcels, len(nodes)))
        return self.from_labels(self.labels[nodes], graph)

    def to_image(self, values: Any) -> Any:
        """A NIfTI image of ``values``, of shape (n_features,) or (n_maps, n_features)."""
        if self.graph is None:
            raise ValueError("These parcels have no mask: pass graph= to Parcels.from_labels.")
        return self.graph.to_image(values)
