"""Contrasts, a decoder's patterns and weights, and searchlights, with their clusters."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from bayes_fmri.evaluation.local_decoders import as_local
from bayes_fmri.evaluation.searchlights import Searchlight
from bayes_fmri.inference.peaks import cluster_table
from bayes_fmri.plotting.maps import Canvas, Layer
from bayes_fmri.plotting.views import Volume
from bayes_fmri.reports import figures
from bayes_fmri.reports.page import (
    DIAGNOSTICS,
    MAPS,
    METHODS,
    SCORES,
    SUMMARY,
    Heading,
    Listing,
    Page,
    Picture,
    as_text,
    contrast_stem,
    listed,
)

_MOST_CLASSES, _MOST_ROWS, _MOST_OPEN = 8, 10, 4
_SIDES = {"two-sided": "two-sided", "greater": "positive only", "less": "negative only"}
_TFCE = "threshold-free cluster enhancement (Smith and Nichols 2009)"


def decoder_maps(model: Any) -> dict[str, Any]:
    """The ``patterns`` and, of a linear decoder, the ``weights``, where one set serves everyone."""
    found = {name: getattr(model, f"{name}_", None) for name in ("patterns", "weights")}
    if not hasattr(type(model), "patterns_") and hasattr(model, "classes_"):
        means = getattr(model, "mu_", None)
        if isinstance(means, xr.DataArray) and means.dims == ("condition", "feature"):
            found["patterns"] = means - means.mean("condition")
    return {name: own for name, own in found.items() if isinstance(own, xr.DataArray | pd.Series)}


def add_decoder_maps(page: Page, model: Any, canvas: Canvas) -> None:
    """Where the classes differ, and what the decoder computes."""
    captions = {
        "patterns": "Where the signal lies: each class's mean about the average of all, or the "
        "change per unit of a continuous label. Not thresholded.",
        "weights": "What the decoder multiplies each feature by. A feature may have weight only "
        "because it cancels noise in others, so read the patterns for where the signal lies.",
    }
    for name, maps in (found := decoder_maps(model)).items():
        rows, caption = {name: maps}, captions[name]
        if not maps.any():
            caption = "All are zero, so the features play no part in the model's predictions."
        if maps.ndim == 2:
            rows = {own[maps.dims[0]].item(): own for own in maps[:_MOST_CLASSES]}
            caption += f" The first {len(rows)} of {len(maps)} classes." * (len(rows) < len(maps))
        layers = [Layer.signed(str(k), canvas.place(own), like=maps) for k, own in rows.items()]
        names = maps.index if isinstance(maps, pd.Series) else maps[maps.dims[-1]].values
        page.add(MAPS, Heading(name.capitalize()), _picture(canvas, layers, caption, names))
    if "weights" in found:
        page.add(METHODS, "Activation patterns are given beside the weights (Haufe et al. 2014).")


def contrast_clusters(found: xr.Dataset, canvas: Canvas) -> pd.DataFrame | None:
    """The clusters of a contrast's discoveries, or None where features do not touch."""
    return _clusters(_heights(found)[1], found, canvas)


def accuracy_clusters(result: Searchlight, group: Any, canvas: Canvas) -> pd.DataFrame | None:
    """The clusters of neighbourhoods above chance, or None for regions or with no test."""
    is_regional = result.neighbourhoods.regions is not None
    table = None if is_regional else _clusters(result.accuracy, group, canvas)
    return None if table is None else table.rename(columns={"statistic": "accuracy"})


def add_contrasts(page: Page, contrasts: Sequence[xr.Dataset], canvas: Canvas) -> None:
    """A figure and a table for each. Files are numbered, so that no name enters a path."""
    counts: dict[str, list[str]] = {}
    for number, found in enumerate(contrasts, start=1):
        found = found if found.dims else found.expand_dims("feature")
        name, stem, chosen = found.attrs["contrast"], contrast_stem(number), found["discovery"]
        statistic, heights = _heights(found)
        count, rule = int(chosen.sum()), _rule(found.attrs)
        counts.setdefault(rule, []).append(f"{count:,} for {name}")
        title = "posterior mean" + f": {name}" * (name != "mean") if "mean" in found else statistic
        layers = [Layer.signed(title, canvas.place(found.get("mean", heights)))]
        if count:
            shown = canvas.place(heights.where(chosen))
            layer = Layer.signed(f"{count:,} discoveries: {statistic}", shown, like=heights)
            layers.append(layer._replace(is_solid=True))
        tested = int(heights.notnull().sum())
        caption = f"{count:,} of {tested:,} {canvas.unit} are discoveries, at {rule}."
        picture = _picture(canvas, layers, caption, found["feature"].values)
        page.add(MAPS, Heading(name), picture, file=f"{stem}.png")
        if (clusters := contrast_clusters(found, canvas)) is not None:
            page.files[f"{stem}_clusters.tsv"] = clusters
        table = _peaks(heights.rename(statistic), found, clusters)
        page.add(MAPS, replace(table, is_folded=len(contrasts) > _MOST_OPEN))
        page.add(METHODS, _test(found.attrs))
        if len(contrasts) <= _MOST_OPEN and tested >= 50:
            caption = f"{name}, over all {canvas.unit}."
            caption += " With no effect it centres on 0." * ("mean" in found)
            page.add(DIAGNOSTICS, figures.histogram(heights, statistic, caption, 0))
    for rule, own in counts.items():
        page.add(SUMMARY, f"Discoveries at {rule}: {listed(own)}.")
    if len(contrasts) > 1:
        page.add(METHODS, f"Each of the {len(contrasts)} contrasts was corrected on its own.")


def add_searchlight(page: Page, result: Searchlight, group: Any, canvas: Canvas) -> None:
    """Accuracy in each neighbourhood and, with ``group_accuracy``'s result, in the population."""
    where, accuracy, chance = result.neighbourhoods, result.accuracy, result.chance
    has_regions = where.regions is not None
    places = f"{len(where):,} " + ("regions" if has_regions else "neighbourhoods")
    page.add(
        SUMMARY,
        f"Balanced accuracy averages {float(accuracy.mean()):.3f} over {places}, against "
        f"{chance:.3g} by chance. The highest is {float(accuracy.max()):.3f}, which selection "
        "biases upwards.",
    )
    page.add(METHODS, *_searchlight_methods(result, group, places))
    layer = Layer.signed("balanced accuracy", where.to_features(accuracy), chance)
    layers = [layer._replace(low=max(layer.low, 0), high=min(layer.high, 1))]
    caption = f"{result.design}. Chance is {chance:.3g}."
    if group is not None and "discovery" in group:
        count = f"{int(group['discovery'].sum()):,}"
        page.add(SUMMARY, f"At a family-wise error rate of 0.05, {count} beat chance.")
        shown = where.to_features(accuracy.where(group["discovery"]))
        title = f"{count} above chance, family-wise"
        layers.append(layers[0]._replace(title=title, values=shown, is_solid=True))
    if group is not None and group["n_testable"].any():
        layers.append(Layer("prevalence", where.to_features(group["prevalence"]), 0, 1))
        caption += " Prevalence is the most probable share of people who can be decoded."
    page.add(MAPS, _picture(canvas, layers, caption, None), file="accuracy.png")
    maps = xr.Dataset() if group is None else group
    if (clusters := accuracy_clusters(result, maps, canvas)) is not None:
        page.files["clusters.tsv"] = clusters
    page.add(MAPS, _peaks(accuracy, maps, clusters))

    caption = f"Over all {places}. The dotted line is chance."
    page.add(SCORES, figures.histogram(accuracy, "balanced accuracy", caption, chance))
    if len(people := result.per_subject.to_pandas()) > 1:
        caption = f"Each person's mean over all {places}. The dotted line is chance."
        table = people.mean(axis=1).to_frame()
        page.add(DIAGNOSTICS, figures.dots(table, "balanced accuracy", caption, chance))


def _picture(canvas: Canvas, layers: list[Layer], caption: str, names: Any) -> Picture:
    if isinstance(canvas.shape, Volume):
        caption += " Left is on the left, and positions are in mm."
    elif canvas.shape is None and canvas.unit in ("vertices", "grayordinates"):
        caption += " Give the meshes as anatomy to see this on the cortex."
    return Picture.of(canvas.draw(layers, Figure(), names), caption)


def _heights(found: xr.Dataset) -> tuple[str, xr.DataArray]:
    """What peaks are found in: the permutations' t, F, or the posterior mean in SDs."""
    if "t" in found:
        return "t" if "mean" in found else "root of F", found["t"]
    if "f" in found:
        return "F", found["f"]
    return "mean / SD", found["mean"] / found["sd"].where(found["sd"] > 0)


def _clusters(heights: Any, maps: xr.Dataset, canvas: Canvas) -> pd.DataFrame | None:
    if canvas.graph is None or "discovery" not in maps or len(canvas.graph) != heights.size:
        return None
    return cluster_table(heights, maps["discovery"], canvas.graph, columns=maps)


def _peaks(heights: Any, maps: xr.Dataset, clusters: pd.DataFrame | None) -> Listing:
    """The clusters of discoveries; or, where there can be none, the strongest features."""
    hidden = ["t", "f", "n_significant", "n_testable", "prevalence_low", "prevalence_high"]
    if clusters is not None:
        table = clusters.assign(feature=heights["feature"].values[clusters["feature"]])
        table = table.drop(columns=hidden + ["feature"] * ("volume" in table), errors="ignore")
        table = table.rename(columns={"statistic": heights.name, "volume": "mm³"})
        caption = "Clusters of discoveries, the largest first, with up to three peaks each."
    else:
        maps = maps.drop_vars(hidden, errors="ignore").assign({heights.name: heights})
        table = maps.to_dataframe().dropna(subset=heights.name)
        table = table.sort_values(heights.name, key=np.abs, ascending=False, kind="stable")
        caption = f"By the size of {heights.name}."
    return Listing(caption, table.dropna(axis=1, how="all"), _MOST_ROWS)


def _rule(settings: dict[Any, Any]) -> str:
    if settings["control"] == "fdr":
        rate = f"a false discovery rate of {settings['fdr']:g}"
    else:
        rate = f"a family-wise error rate of {settings['alpha']:g}"
    details = [_SIDES[settings["alternative"]], *["TFCE"] * (settings["control"] == "tfce")]
    if threshold := settings["threshold"]:
        side = {"two-sided": "beyond ±", "greater": "above ", "less": "below "}
        details[0] = side[settings["alternative"]] + as_text(threshold)
    return f"{rate} ({', '.join(details)})"


def _test(settings: dict[Any, Any]) -> str:
    if settings["control"] == "fdr":
        how = "the posterior tail probabilities (Benjamini and Hochberg 1995)"
    else:
        statistic = _TFCE if settings["control"] == "tfce" else "the test statistic"
        how = (
            f"the maximum of {statistic} in up to {settings['n_permutations']:,} permutations or "
            "sign flips of whole units (Freedman and Lane 1983)"
        )
    return f"Contrasts were thresholded at {_rule(settings)}, from {how}."


def _searchlight_methods(result: Searchlight, group: Any, places: str) -> list[str]:
    where = result.neighbourhoods
    if where.regions is None:
        affine = getattr(where.graph, "affine", None)
        unit = "voxels" if np.all(affine == np.eye(4)) else "mm"  # An array has no size.
        size = f"{where.radius:.3g} {'along the graph' if affine is None else unit}"
        places += f" of radius {size} (a searchlight; Kriegeskorte et al. 2006)"
    words = [f"Balanced accuracy was cross-validated in each of {places}, in {result.design}."]
    words.append(
        "The model was refitted in each neighbourhood."
        if as_local(result.estimator) is None
        else "In each fold the model was fitted once to all features, with equal class priors, "
        "and each neighbourhood predicted from its own features."
    )
    if group is None:
        return words
    units, control = group.attrs["units"], group.attrs["control"]
    words.append(f"The mean accuracy was inferred with the {units} as units.")
    if "discovery" in group:
        words.append(
            f"It was tested against chance at a family-wise error rate of 0.05, by sign flips of "
            f"{units} and the maximum of {_TFCE if control == 'tfce' else 't'}."
        )
        if units == "people":
            words.append("This shows an effect in at least some people (Allefeld et al. 2016).")
    if group["n_testable"].any():
        words.append("Prevalence came from a test of each person at 0.05 (Ince et al. 2021).")
    return words
