"""Many maps at once, on whatever their features have: voxels, a mesh, or only an order."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import nibabel as nib
import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.graph import Graph
from bayes_fmri.io.files import FileError, decoding, is_path, name_of
from bayes_fmri.io.space import Space
from bayes_fmri.plotting.axes import MOST_NAMED, name_ticks, shorten
from bayes_fmri.plotting.views import BrainView, Surface, Volume, mni_template

_STANDARD_SPACES = (3, 4)  # NIfTI's codes for Talairach and MNI coordinates.
_CORTEX = ("CIFTI_STRUCTURE_CORTEX_LEFT", "CIFTI_STRUCTURE_CORTEX_RIGHT")
# In pixels.
_WIDTH, _DPI, _TITLE, _CAPTION, _BAR = 1200, 115, 30, 22, 100


class Layer(NamedTuple):
    """One map to draw. NaN is left out, and values near a ``centre`` fade, unless ``is_solid``."""

    title: str
    values: Array
    low: float
    high: float
    centre: float | None = None
    is_solid: bool = False

    @classmethod
    def signed(cls, title: str, values: Any, centre: float = 0.0, like: Any = None) -> Self:
        """On a scale that covers all but the most extreme of ``like``, by default of itself."""
        sizes = np.abs(np.asarray(values if like is None else like, float).ravel() - centre)
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        reach = float(np.quantile(sizes, 0.998, method="higher")) if len(sizes) else 1.0
        return cls(title, np.asarray(values, float), centre - reach, centre + reach, centre)

    def colours(self, values: Array, grey: Any) -> Array:
        """The RGB of ``values`` over a ``grey`` ground."""
        opacity = 1.0 - np.isnan(values)
        if self.centre is None:
            colours = colormaps["viridis"](
                np.nan_to_num(values - self.low) / (self.high - self.low)
            )
        else:
            reach = max(self.high - self.centre, self.centre - self.low)
            scaled = (np.nan_to_num(values - self.centre) / reach).clip(-1, 1)
            # The palest colours are skipped, since small values fade to the ground instead.
            colours = colormaps["RdBu_r"](0.5 + 0.3 * scaled + 0.17 * np.sign(scaled))
            opacity *= np.abs(2 * scaled).clip(self.is_solid, 1)
        return np.asarray(opacity[..., None] * colours[..., :3] + ((1 - opacity) * grey)[..., None])


@dataclass(frozen=True, eq=False)
class Canvas:
    """Where features lie: a ``Space``, a ``Graph`` or None, and the picture that this allows."""

    where: Any = None
    shape: Volume | Surface | None = None

    @classmethod
    def read(cls, where: Any, anatomy: Any = None) -> "Canvas":
        """Take ``plot_maps``'s ``mask`` and ``anatomy``."""
        if isinstance(where, Canvas):
            return where
        for name in ("space", "graph", "mask"):
            where = getattr(where, name, where)
        is_standard = isinstance(where, Space) and where.grid.anatomy in _STANDARD_SPACES
        if not isinstance(where, Space | Graph | None):
            where = _open(where)
            is_standard = getattr(where, "header", {}).get("sform_code") in _STANDARD_SPACES
            where = Graph.from_mask(where)
        given = [] if anatomy is None else [anatomy]
        given = [*anatomy] if isinstance(anatomy, list | tuple) else given
        if isinstance(where, Space) and where.grid.kind != "NIfTI":
            return cls(where, _surface(where, given) if given else None)
        if where is None or (isinstance(where, Graph) and where.voxels is None):
            return cls(where)
        numbers = where.to_image(1 + np.arange(len(getattr(where, "features", where))))
        features = nib.Nifti1Image(np.asarray(numbers.dataobj, np.int32) - 1, numbers.affine)
        image, *others = given or ["mni" if is_standard else None]
        image = mni_template() if str(image) == "mni" else _open(image)
        if others or not (image is None or len(getattr(image, "shape", ())) >= 3):
            raise ValueError("These maps are volumes, so their anatomy is one NIfTI image, or mni.")
        return cls(where, Volume(features, image))

    @property
    def unit(self) -> str:
        """What the features are, in the plural."""
        if not isinstance(self.where, Space):
            return "voxels" if self.shape else "features"
        if self.where.regions is not None or self.where.grid.has_parcels:
            return "regions"
        kinds = {"NIfTI": "voxels", "GIFTI": "vertices", "CIFTI": "grayordinates"}
        return kinds[self.where.grid.kind]

    @cached_property
    def graph(self) -> Graph | None:
        """Which features touch, if that is known."""
        if isinstance(self.shape, Surface) and self.unit != "regions":
            return self.shape.graph(len(self.where.features))
        if isinstance(self.where, Space):
            return Graph.from_mask(self.where.mask_image()) if self.unit == "voxels" else None
        return self.where if isinstance(self.where, Graph) else None

    def place(self, values: Any) -> Array:
        """One value per feature. Those of a selection go by name, and the rest are NaN."""
        series = values.to_series() if hasattr(values, "dims") and values.ndim == 1 else values
        names = getattr(self.where, "features", self.where)
        if isinstance(series, pd.Series) and isinstance(names, pd.Index):
            is_named = names.is_unique and series.index.isin(names).all()
            series = series.reindex(names) if is_named else series
        placed = np.asarray(series, float)
        if placed.ndim != 1 or (names is not None and len(placed) != len(names)):
            wanted = "" if names is None else f"the mask's {len(names):,} "
            raise ValueError(f"A map has shape {placed.shape}: not one value for {wanted}features.")
        return placed

    def draw(self, layers: Sequence[Layer], figure: Figure, names: Any = None) -> Figure:
        """Draw a panel per layer. Slices are chosen where the last signed layer is strongest."""
        if self.shape is None:
            return self._profiles(layers, figure, names)
        *_, focus = [layers[0], *(one for one in layers if one.centre is not None)]
        views = self.shape.views(np.nan_to_num(focus.values - (focus.centre or 0)) ** 2)
        return _mosaic(layers, views, figure)

    def _profiles(self, layers: Sequence[Layer], figure: Figure, names: Any) -> Figure:
        n_features = len(layers[0].values)
        names = getattr(self.where, "features", names)
        ticks = dict(enumerate(names)) if names is not None and len(names) <= MOST_NAMED else {}
        if self.unit == "grayordinates":
            parts = pd.Series(self.where.grid.axis.name[self.where.locations]).drop_duplicates()
            wide = parts[np.diff(parts.index, append=n_features) > n_features / 40]
            ticks = wide.str.removeprefix("CIFTI_STRUCTURE_").str.lower().to_dict()
        figure.set(size_inches=(_WIDTH / _DPI, 1.6 * len(layers) + 0.5 + len(ticks) ** 0.1))
        figure.set(dpi=_DPI, layout_engine="constrained")
        panels = figure.subplots(len(layers), sharex=True, squeeze=False)[:, 0]
        for axes, layer in zip(panels, layers, strict=True):
            size = float(np.clip(80 / n_features**0.5, 1, 7))
            for side, colour in ((1, "#b2182b"), (-1, "#2166ac")):
                own = np.flatnonzero(side * (layer.values - (layer.centre or 0)) >= 0)
                axes.plot(own, layer.values[own], "o", color=colour, ms=size, mew=0)
            axes.axhline(layer.centre or 0, color="0.6", linewidth=0.8)
            axes.set_title(shorten(layer.title, 110), loc="left", size=10, parse_math=False)
            axes.spines[["top", "right"]].set_visible(False)
        panels[-1].set(xlim=(-0.5, n_features - 0.5), xlabel=f"{self.unit}, in the order read")
        if ticks:
            name_ticks(panels[-1].xaxis, ticks.values(), [*ticks], 24)
        return figure


def plot_maps(maps: Mapping[str, Any], mask: Any = None, *, anatomy: Any = None) -> Figure:
    """Plot signed maps, a row each: on slices, on a surface, or else along their features.

    Parameters
    ----------
    maps : mapping of title to array of shape (n_features,)
        NaN is left out. The slices are chosen where the last map is strongest.
    mask : image, path, Graph, or the result of ``read_trials`` or ``read_maps``, optional
        Where the features lie.
    anatomy : "mni", image, path, or meshes, optional
        What to draw on: for volumes, by default the MNI template if the header names that space.
        GIFTI maps take a mesh, and CIFTI maps the left and the right one.

    Examples
    --------
    >>> figure = plot_maps({"effect": np.linspace(-1, 1, 60)}, np.ones((5, 4, 3)))
    >>> figure.axes[0].texts[0].get_text()
    'effect'
    """
    import matplotlib.pyplot as plt

    if not isinstance(maps, Mapping) or not maps:
        raise TypeError("Pass the maps by title, as in plot_maps({'effect': values}, mask).")
    canvas = Canvas.read(mask, anatomy)
    layers = [Layer.signed(str(title), canvas.place(values)) for title, values in maps.items()]
    return canvas.draw(layers, plt.figure())


def _open(source: Any) -> Any:
    if not is_path(source):
        return source
    with decoding(source, "an image"):
        return nib.load(source)


def _surface(space: Space, sources: list[Any]) -> Surface:
    from nilearn.surface import load_surf_mesh

    features = np.asarray(space.membership if space.regions else range(len(space.locations)))
    hemispheres = [(space.grid.size, np.arange(space.grid.size))]
    if space.grid.has_parcels:
        raise ValueError("CIFTI parcels are shown as a table, and take no anatomy.")
    if space.grid.kind == "CIFTI":
        axis = space.grid.axis
        hemispheres = [
            (axis.nvertices[name], np.where(axis.name == name, axis.vertex, -1))
            for name in _CORTEX
            if name in axis.nvertices
        ]
    if len(sources) != len(hemispheres):
        raise ValueError(f"These maps need {len(hemispheres)} meshes as anatomy, the left first.")
    meshes = []
    for source, (size, vertices) in zip(sources, hemispheres, strict=True):
        with decoding(name := name_of(source, "The mesh"), "a surface mesh"):
            mesh = load_surf_mesh(source)
        if len(mesh.coordinates) != size:
            raise FileError(f"{name}: it has {len(mesh.coordinates):,} vertices, not {size:,}.")
        own = np.full(size + 1, -1)  # The last takes the locations that lie elsewhere.
        own[vertices[space.locations]] = features
        meshes.append((np.asarray(mesh.coordinates, float), np.asarray(mesh.faces), own[:-1]))
    return Surface(meshes)


def _mosaic(layers: Sequence[Layer], views: list[BrainView], figure: Figure) -> Figure:
    """One image holds every panel and colour bar: an Axes for each would take most of the time."""
    height = max(len(view.grey) for view in views)
    starts = np.cumsum([0, *(view.grey.shape[1] for view in views)])
    width, step = starts[-1] + _BAR, _TITLE + height + _CAPTION
    n_columns = min(max(_WIDTH // width, 1), len(layers))
    picture = np.ones((step * -(-len(layers) // n_columns), width * n_columns, 3), np.float32)
    figure.set(size_inches=np.divide(picture.shape[1::-1], _DPI), dpi=_DPI)
    axes = figure.add_axes((0, 0, 1, 1))
    for number, layer in enumerate(layers):
        top, left = step * (number // n_columns) + _TITLE, width * (number % n_columns)
        title, values = shorten(layer.title, width // 9), np.append(layer.values, np.nan)
        axes.text(left + 4, top - 7, title, size=10, parse_math=False)
        for view, start in zip(views, left + starts, strict=False):
            rows, columns = view.grey.shape
            tile = layer.colours(values[view.features], view.grey)
            picture[top : top + rows, start : start + columns] = tile
            if number >= len(layers) - n_columns:
                place = start + columns / 2, top + height + 15
                axes.text(*place, view.label, size=8, color="0.35", ha="center")
        bar, upper, length = left + starts[-1] + 8, top + height // 6, height * 2 // 3
        scale = np.linspace(layer.high, layer.low, length)[:, None]
        picture[upper : upper + length, bar : bar + 11] = layer.colours(scale, 0.82)
        for value, row in ((layer.high, upper + 8), (layer.low, upper + length)):
            axes.text(bar + 16, row, f"{value:.3g}", size=8)
    axes.imshow((255 * picture).astype(np.uint8), interpolation="nearest", aspect="auto")
    axes.set_axis_off()
    return figure
