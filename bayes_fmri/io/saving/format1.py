"""Files of format 1, as the groups that `netcdf.read` gives for format 2.

Format 1 described the private objects of its release. They are read as dicts, and their class names
are mere tags. The attribute names here are that release's, whatever the models call them now.
The earliest files lack ``origins`` and a domain's ``gain``.
"""

import json
from typing import Any

import h5py
import numpy as np
from scipy import sparse

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.io.saving.netcdf import Group, contents
from bayes_fmri.io.saving.values import BUILDERS


def read(file: h5py.h5g.GroupID, size: int) -> Group:
    """The groups of the estimator in a file of ``size`` bytes."""
    description = _Description(file, size)
    old = description.decode(json.loads(description.fetch("description.json").tobytes()))
    parameters = {k: v for k, v in old.items() if "_" not in (k[0], k[-1])}
    if isinstance(parameters.get("prior"), dict):
        parameters["prior"] = _fields(parameters["prior"])
    if "n_groups" in parameters:
        parameters |= _raw_support(parameters["threshold"])
    marks = ("means_fit_", "model_") if "effects" in old else ("n_features_in_", "members_")
    saved = {
        "is_fitted": any(name in old for name in marks),
        "spatial": _structure(parameters.pop("spatial")) if old.get("spatial") else None,
        "parameters": parameters,
        "set_output": old.get("_sklearn_output_config", {}).get("transform"),
    }
    if "n_features_in_" in old:
        saved |= _features(old)
    if "means_fit_" in old:
        saved |= _hierarchy(old)
    elif "model_" in old:
        saved |= _factors(old)
    elif "selected_" in old:
        saved["selection"] = _take(old, "score=scores_ selected=selected_")
    elif "membership_" in old:
        regions, members = old["membership_"].nonzero()
        saved["regions"] = {"region": old["regions_"], "member": members, "member_of": regions}
    elif "members_" in old:
        saved["connectivity"] = _take(old, "region=regions_ members=members_ support=support_")
    return saved


def _raw_support(threshold: Any) -> Group:
    """That release subtracted no surrogates, and took a negative threshold as a floor."""
    levels = np.asarray(threshold, dtype=np.float64)
    if not (levels < 0).all():
        return {"n_surrogates": 0}
    floors = [f">{np.format_float_positional(level)}" for level in levels.ravel()]
    return {"n_surrogates": 0, "threshold": floors if levels.ndim else floors[0]}


class _Description:
    """Decodes the JSON that said how a file's arrays fit together."""

    def __init__(self, file: h5py.h5g.GroupID, size: int) -> None:
        self._file, self._size = file, size
        self._shared: dict[int, Any] = {}

    def fetch(self, name: str) -> Array:
        return contents(h5py.h5d.open(self._file, name.encode()), self._size)

    def decode(self, item: Any) -> Any:
        if not isinstance(item, dict):
            return item
        kind = item["kind"]
        if kind == "object":
            state = {name: self.decode(value) for name, value in item["state"].items()}
            self._shared[item["number"]] = state | {"_class": item["class"].partition(":")[2]}
        elif kind == "array":
            self._shared[item["number"]] = self._array(item)
        if kind in ("object", "array", "same"):
            return self._shared[item["number"]]
        if "items" in item:
            items = list(map(self.decode, item["items"]))
            return items if kind == "list" else BUILDERS[kind](items)
        return _build(
            kind, {name: self.decode(part) for name, part in item.items() if name != "kind"}
        )

    def _array(self, item: Group) -> Array:
        dtype, shape = np.dtype(item["dtype"]), item["shape"]
        if "variable" in item:
            stored = self.fetch(item["variable"]).astype(dtype, copy=False)
            return stored.T if item["transposed"] else stored.reshape(shape)
        text = self.fetch(item["json"]).tobytes() if "json" in item else "[]"
        items = [each if type(each) is str else self.decode(each) for each in json.loads(text)]
        return np.fromiter(items, dtype, len(items)).reshape(shape)


def _build(kind: str, parts: Group) -> Any:
    """A value of any kind that a fit accepted. The others stay as their parts."""
    match kind:
        case "dict":
            return dict(zip(parts["keys"], parts["values"], strict=True))
        case "bytes":
            return parts["values"].tobytes()
        case "sparse":
            return sparse.csr_array((parts["data"], tuple(parts["at"])), parts["shape"])
        case "index" | "variable":
            return parts["values"]
        case "dataarray":
            return parts["variable"]
        case "generator" | "randomstate":
            return BUILDERS[kind](parts["state"])
        case "series":
            index = None if isinstance(parts["index"], dict) else parts["index"]
            return BUILDERS[kind]([parts["values"], index, parts["name"]])
        case "scalar" | "range" | "categorical" | "extension":
            return BUILDERS[kind](list(parts.values()))
    return parts


def _take(old: Group, names: str) -> Group:
    """Some attributes, each named ``new=old``, or once if its name stayed."""
    return {name.split("=")[0]: old[name.split("=")[-1]] for name in names.split()}


def _fields(old: Group) -> Group:
    return {name: value for name, value in old.items() if name != "_class"}


def _numbered(groups: Any) -> Group:
    return {str(number): group for number, group in enumerate(groups)}


def _stacked(items: list[Group], names: str) -> Group:
    rows = [_take(item, names) for item in items]
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def _structure(old: Group) -> Group:
    if old["_class"] == "Parcels":
        graph = old["graph"] and _structure(old["graph"])
        return _take(old, "n_parcels parcel=labels") | {"graph": graph}
    matrix = old["adjacency"]
    edges = {"weight": matrix.data, "neighbour": matrix.indices, "first_edge": matrix.indptr}
    return edges | _take(old, "spacing volume_shape voxel=voxels affine")


def _features(old: Group) -> Group:
    space, other = None, old["space_"]
    if isinstance(other, dict) and other.get("_class") == "Space":
        space, other = other, None
        cleaning = space["preprocessing"] and _fields(space["preprocessing"])
        space = _fields(space["grid"]) | _take(
            space, "location=locations region=membership regions"
        )
        space |= {"preprocessing": cleaning, "keep_zeros": True}
    names = old.get("feature_names_in_", old.get("column_numbers_"))
    return {
        "n_features": old["n_features_in_"],
        "feature": names,
        "space": space,
        "other_space": other,
    }


def _hierarchy(old: Group) -> Group:
    statistics, fit = old["statistics_"], old["means_fit_"]
    saved = _take(old, "fit_seconds=fit_seconds_ batches=batches_ absent_dims=hidden_dims_")
    saved["condition"] = statistics["conditions"]
    saved["domains"] = _take(old, "units=domain_units_ relative_noise=domain_noise_")
    saved["domains"] |= {"effects": statistics["effects"]["types"], "labels": statistics["domains"]}
    if moments := statistics["covariates"]:
        moments = _take(moments, "mean=means scatter cross_products=cross levels=keys")
    saved["statistics"] = _take(
        statistics, "count=counts mean=means sum_of_squares=squares n_weighted"
    )
    saved["statistics"] |= {"sites": statistics.get("origins", ()), "covariates": moments}
    if "classes_" in old:
        saved["classes"] = _take(old, "class=classes_ class_prior=class_prior_")
    if "decoder_" in old:
        saved |= _lda(old["decoder_"])
    elif "tempering_" in old:
        system = fit.get("plain", fit).get("system")
        slopes = np.empty((len(system["basis"]["names"]) if system else 0, old["n_features_in_"]))
        saved["calibration"] = old["tempering_"] and _gnb_calibration(old, slopes)
    match fit["_class"]:
        case "PublishedFit":
            names = "method noise_is_known theta mu=centre between noise collapsed"
            return saved | {"published": _take(fit, names)}
        case "MarginalFit":
            return saved | _marginal(fit)
        case "MixtureFit":
            return saved | _mixture(fit)
        case "SpatialFit":
            saved |= _spatial(fit, statistics["bands"], old["spatial"])
    return saved | _system(fit["system"])


def _system(old: Group) -> Group:
    design = {"random_effects": list(map(_fields, old["design"]["components"]))}
    names = """log_ratio_mean=location log_ratio_sd=spread flat_power mean=centre
        precision=fixed_precision noise_df noise_sum_of_squares=noise_squares fixed_df=used_df
        noise_scale=noise_guess varies=varying"""
    design |= _take(old["basis"], "slopes=names matrix offset")
    return {"design": design, "prior": _take(old["prior"], names)}


def _marginal(old: Group) -> Group:
    return _system(old["system"]) | {
        "variances": _take(old["solution"], "log_ratio=log_ratios noise"),
        "means": _take(old["solution"], "fixed fixed_variance theta predictive_variance=spread"),
    }


def _gnb_calibration(old: Group, slopes: Array) -> Group:
    tempering, (own, population) = old["tempering_"], old["left_out_"]["scores"]
    later = np.where(own == -1e100, np.nan, 0.0)  # The mark of a class that came later.
    return {
        "log_scale": float(np.log(tempering["known"])),
        "log_scale_if_new": np.log([tempering["new"] / tempering["known"]]),
        **{"bias_weight": 0.0, "tail_exponent": 0.0, "typical_size": 1.0},
        **{"own_score": own + later, "population_score": population + later},
        **{"covariates": np.zeros((len(own), len(slopes))), "n_examples": old["calibrated_on_"]},
        **_take(tempering, "typical_examples=typical own_weight"),
        **_take(old["left_out_"], "truth own_examples"),
        **_as_fitted(slopes),
    }


def _as_fitted(slopes: Array) -> Group:
    """That release adjusted new examples by the fitted slopes."""
    return {"slope_shift": np.zeros(slopes.shape), "score_slopes": np.empty((0, 0))}


def _lda(old: Group) -> Group:
    names = "domain_number=domains origin=origins weights intercept=intercepts patterns slopes"
    rules = _take(old["rules"], names) | _take(old["calibration"], "typical_distance=distance")
    names = """own_weight bias_weight tail_exponent=tail log_scale=level log_scale_if_new=new_steps
        typical_size"""
    return {
        "covariance": _fields(old["covariance"]),
        "calibration": _take(old["calibration"], names) | _as_fitted(rules["slopes"]),
        "discriminants": rules | _take(old, "is_spatial n_tuned"),
    }


def _mixture(old: Group) -> Group:
    names = "name n_effective is_gradient"
    partitions = _take(old["partitions"], "cluster=labels probability=probabilities")
    partitions["profiles"] = _numbered(_take(each, names) for each in old["channels"])
    return {
        "partitions": partitions | _take(old, "concentration"),
        "unclustered": _marginal(old["plain"]),
        "clustered": None if old["best"] is old["plain"] else _marginal(old["best"]),
    }


def _spatial(old: Group, bands: Group, given: Group) -> Group:
    fields, spectra = old["fields"], old["fields"]["spectra"]
    group = _take(old, "feature_number=live")
    group |= _take(fields, "noise_sd=scale rotated_data=rotated mean=effects")
    group |= _take(fields["strata"], "rotated_design=loadings term_of blocks")
    group |= _take(
        spectra,
        "hyperparameters=strengths eigenvalue=eigenvalues eigenvalue_share=shares least_kappa",
    )
    group |= _take(
        spectra["noise"], "noise_precision=coefficients largest_eigenvalue=bound noise_level=level"
    )
    group |= _take(fields["prior"], "prior_mean=mean prior_sd=sd")
    group |= _take(fields["evidence"], "n_eigenvalues=counts power leverage n_contrasts=sizes")
    learnt = None if old["structure"] is given else _structure(old["structure"])
    noise = _take(bands, "sum_of_squares=squares level") | {"spatial": learnt}
    return {"fields": group, "noise_spectrum": noise}


def _factors(old: Group) -> Group:
    model, target, summary = old["model_"], old["model_"]["target"], old["summary_"]
    saved = _take(old, "fit_seconds=fit_seconds_ batches=batches_ own_voxels=own_voxels_")
    saved |= _take(model, "n_targets domains_are_merged=merged unidentified_factors=slots")
    saved |= _take(model, "lower_bound=objective converged")
    names = """voxel_set=space units=scale n_examples=count n_labelled=labelled target_sum=total
        target_mean=level variance_inflation=inflation calibration_scale=gain"""
    saved["domains"] = _stacked([{"gain": 1.0} | each for each in model["domains"]], names)
    saved["domains"] |= {"effects": old["effects_"]["types"], "labels": old["domains_"]}
    if "classes" in target:
        saved["target"] = _take(target, "class=classes code=codes class_prior=prior")
    else:
        saved["target"] = _take(target, "mean=centre sd between_variance=between")
    saved["loadings"] = _numbered(_loadings(old, number) for number in range(len(model["spaces"])))
    saved["regressions"] = _numbered(
        _take(each, "factor=factors second_moment=moment n_labelled=count stimuli scores")
        | _take(each["link"], "weights weight_covariance=uncertainty noise relevance")
        for each in model["groups"]
    )
    if summary:
        names = (
            "voxel_set=space df=dof is_on=switches root=rows target_root=deviations unit_of=units"
        )
        views = _numbered(_take(view, names) for view in summary["views"])
        names = "code=codes pattern_of=pattern has_view=members is_labelled=labelled count=counts"
        summary = _take(summary, names) | {"views": views}
    saved |= {"sites": old.get("origins_", ()), "prior": model["target_prior"], "scatter": summary}
    return saved | {"calibration": _factor_calibration(model)}


def _factor_calibration(old: Group) -> Group:
    names = (
        "scale=gain variance_inflation=inflation random_slope_variance=departure n_examples=count"
    )
    return {"known": _take(old["known"], names), "new": _take(old["unseen"], names)}


def _loadings(old: Group, number: int) -> Group:
    space = old["model_"]["spaces"][number]
    members = [domain for domain in old["model_"]["domains"] if domain["space"] == number]
    group = _features(old["columns_"][old["domains_"][number]]) if old["own_voxels_"] else {}
    group |= _take(space, "factor=factors second_moment=moment n_labelled=count regression=group")
    group |= _take(space, "between_variance=between population_mean=population")
    group |= _take(space["voxels"], "varies=varying sd")
    names = """mean variance inclusion noise_precision=precision log_bayes_factor=evidence
        is_active=active"""
    group |= _take(space["loadings"], names)
    group |= _take(
        space["loadings"]["prior"], "spike slab density is_pooled=pooled noise_shape noise_rate"
    )
    names = "cross_products=cross factor_scatter=square sum_of_squares=voxel_squares df=dof"
    group |= _take(space["statistics"], names)
    group |= _stacked(members, "is_on=switches offset=mean factor_mean=centre")
    if members[0]["own"]:
        names = "target_scatter=square target_cross_products=cross"
        group |= _stacked([member["own"] for member in members], names)
    return group
