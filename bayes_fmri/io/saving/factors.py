"""The sparse factor models: loadings for each set of voxels, and what ties them to the target."""

from typing import Any

import numpy as np

from bayes_fmri.data.domains import Effects, domain_names
from bayes_fmri.io.saving import calibration, decoders, features
from bayes_fmri.io.saving.netcdf import Group, arguments, declare, in_order, numbered
from bayes_fmri.models.factors import model as fitted
from bayes_fmri.models.factors.inputs import Columns
from bayes_fmri.models.factors.link import TargetLink
from bayes_fmri.models.factors.loadings import LoadingPrior, Loadings, Statistics
from bayes_fmri.models.factors.pooling import TargetPrior
from bayes_fmri.models.factors.problem import Voxels
from bayes_fmri.models.factors.readout import OwnEffect
from bayes_fmri.models.factors.summary import Scatter, View
from bayes_fmri.models.factors.targets import Classes, Numbers

_ESTIMATOR = {
    "fit_seconds_": "fit_seconds",
    "batches_": "batches",
    "origins_": "sites",
    "own_voxels_": "own_voxels",
}
_MODEL = {
    "n_targets": "n_targets",
    "merged": "domains_are_merged",
    "slots": "unidentified_factors",
    "objective": "lower_bound",
    "converged": "converged",
}
_CLASSES = {
    "classes": "class(class)",
    "codes": "code(class, target)",
    "prior": "class_prior(class)",
}
_NUMBERS = {"centre": "mean", "sd": "sd", "between": "between_variance"}
_TARGET_PRIOR = {"spike": "spike(target)", "slab": "slab(target)", "density": "density(target)"}
_CALIBRATION = {
    "gain": "scale",
    "inflation": "variance_inflation",
    "own_variance": "random_slope_variance",
    "count": "n_examples",
}
_DOMAINS = {
    "space": "voxel_set(domain)",
    "scale": "units(domain)",
    "count": "n_examples(domain)",
    "labelled": "n_labelled(domain)",
    "total": "target_sum(domain)",
    "level": "target_mean(domain)",
    "inflation": "variance_inflation(domain)",
    "gain": "calibration_scale(domain)",
}
_MEMBERS = {
    "switches": "is_on(member, factor)",
    "mean": "offset(member, voxel)",
    "centre": "factor_mean(member, factor)",
}
_RANDOM_SLOPES = {
    "square": "target_scatter(member, term, other_term)",
    "cross": "target_cross_products(member, term, voxel)",
}
_MOMENTS = {
    "factors": "factor(factor)",
    "moment": "second_moment(factor, other_factor)",
    "count": "n_labelled",
}
_STIMULI = {"stimuli": "stimuli", "scores": "scores(stimulus, factor)"}
_REGRESSION = {
    "weights": "weights(target, free_factor)",
    "uncertainty": "weight_covariance(free_factor, other_free_factor)",
    "noise": "noise(target, other_target)",
    "relevance": "relevance(free_factor)",
}
_VOXEL_SET = {
    "group": "regression",
    "between": "between_variance",
    "population": "population_mean(voxel_or_target)",
}
_VOXELS = {"varying": "varies(feature)", "sd": "sd(voxel)", "present": "share_present(voxel)"}
_LOADINGS = {
    "mean": "mean(factor, voxel)",
    "variance": "variance(factor, voxel)",
    "inclusion": "inclusion(factor, voxel)",
    "precision": "noise_precision(voxel)",
    "evidence": "log_bayes_factor(factor)",
    "active": "is_active(factor)",
}
_PRIOR = {
    "spike": "spike(factor)",
    "slab": "slab(factor)",
    "density": "density(factor)",
    "pooled": "is_pooled(factor)",
    "noise_shape": "noise_shape",
    "noise_rate": "noise_rate(voxel)",
}
_STATISTICS = {
    "cross": "cross_products(factor, voxel)",
    "square": "factor_scatter(factor, other_factor)",
    "voxel_squares": "sum_of_squares(voxel)",
    "dof": "df",
}
_SCATTER = {
    "codes": "code(unit, target)",
    "pattern": "pattern_of(unit)",
    "members": "has_view(pattern, view)",
    "labelled": "is_labelled(pattern)",
    "counts": "count(pattern)",
}
_VIEW = {
    "space": "voxel_set",
    "dof": "df",
    "switches": "is_on(factor)",
    "rows": "root(row, voxel)",
    "deviations": "target_root(row, target)",
    "units": "unit_of(row)",
}


def to_groups(estimator: Any) -> Group:
    model, labels, summary = estimator.model_, estimator.domains_, estimator.summary_
    groups = {} if estimator.own_voxels_ else features.to_groups(estimator)
    groups |= declare(estimator, _ESTIMATOR) | declare(model, _MODEL)
    holders = [estimator.columns_[label] for label in labels] if estimator.own_voxels_ else [None]
    domains = {"effects": estimator.effects_.types, "labels(domain)": labels}
    groups |= decoders.studies_to_groups(estimator.studies_)
    adapted = {
        f"{n}/": decoders.adaptation_to_groups(a) for n, a in (estimator.adaptations_ or {}).items()
    }
    groups["adapted/"] = adapted or None
    return groups | {
        "domain(domain)": np.array(domain_names(labels)),
        "domains/": domains | _stack(model.domains, _DOMAINS),
        "target/": declare(
            model.target, _CLASSES if isinstance(model.target, Classes) else _NUMBERS
        ),
        "prior/": model.target_prior and declare(model.target_prior, _TARGET_PRIOR),
        "calibration/": _calibration_to_group(model),
        "regressions/": numbered(
            declare(each, _MOMENTS | _STIMULI) | declare(each.link, _REGRESSION)
            for each in model.groups
        ),
        "loadings/": numbered(_space_to_group(model, *pair) for pair in enumerate(holders)),
        "scatter/": summary
        and declare(summary, _SCATTER)
        | {"views/": numbered(declare(view, _VIEW) for view in summary.views)},
    }


def from_groups(estimator: Any, saved: Group) -> None:
    vars(estimator).update(arguments(saved, _ESTIMATOR))
    adapted = {
        int(n): decoders.adaptation_from_groups(g) for n, g in (saved.get("adapted") or {}).items()
    }
    estimator.studies_, estimator.adaptations_ = (
        decoders.studies_from_groups(saved),
        adapted or None,
    )
    target, prior, sets = saved["target"], saved["prior"], in_order(saved["loadings"])
    estimator.effects_ = Effects(saved["domains"]["effects"])
    estimator.domains_, estimator.columns_ = list(saved["domains"]["labels"]), {}
    if estimator.own_voxels_:
        for label, own in zip(estimator.domains_, sets, strict=True):
            estimator.columns_[label] = features.from_groups(Columns(), own)
    else:
        features.from_groups(estimator, saved)
    estimator.model_ = fitted.FactorModel(
        Classes(**arguments(target, _CLASSES))
        if "class" in target
        else Numbers(**arguments(target, _NUMBERS)),
        target_prior=prior and TargetPrior(**arguments(prior, _TARGET_PRIOR)),
        groups=[
            fitted.Group(
                link=TargetLink(**arguments(each, _REGRESSION)),
                **arguments(each, _MOMENTS | _STIMULI),
            )
            for each in in_order(saved["regressions"])
        ],
        spaces=list(map(_space_from_group, sets)),
        domains=_domains_from_groups(saved["domains"], sets),
        **arguments(saved, _MODEL) | _calibration_from_group(saved["calibration"]),
    )
    estimator.n_iter_, estimator.summary_ = len(estimator.model_.objective), None
    if scatter := saved["scatter"]:
        views = [View(**arguments(view, _VIEW)) for view in in_order(scatter["views"])]
        estimator.summary_ = Scatter(views, **arguments(scatter, _SCATTER))


def _calibration_to_group(model: fitted.FactorModel) -> Group:
    return {
        "known/": declare(model.known, _CALIBRATION),
        "new/": declare(model.unseen, _CALIBRATION),
    }


def _calibration_from_group(saved: Group) -> dict[str, Any]:
    known, new = (fitted.Confidence(**arguments(saved[k], _CALIBRATION)) for k in ("known", "new"))
    return {"known": known, "unseen": new}


def _space_to_group(model: fitted.FactorModel, number: int, holder: Columns | None) -> Group:
    space, members = model.spaces[number], [d for d in model.domains if d.space == number]
    group = {} if holder is None else features.to_groups(holder)
    group |= declare(space, _MOMENTS | _VOXEL_SET) | declare(space.voxels, _VOXELS)
    group |= declare(space.loadings, _LOADINGS) | declare(space.loadings.prior, _PRIOR)
    group |= calibration.range_to_groups(space.usual)
    group |= declare(space.statistics, _STATISTICS) | _stack(members, _MEMBERS)
    return group | (_stack([d.own for d in members], _RANDOM_SLOPES) if members[0].own else {})


def _space_from_group(saved: Group) -> fitted.VoxelSet:
    saved = {"share_present": np.ones(len(saved["sd"]))} | saved  # Format 1 has none.
    return fitted.VoxelSet(
        voxels=Voxels(**arguments(saved, _VOXELS)),
        loadings=Loadings(
            prior=LoadingPrior(**arguments(saved, _PRIOR)), **arguments(saved, _LOADINGS)
        ),
        statistics=Statistics(**arguments(saved, _STATISTICS)),
        usual=calibration.range_from_groups(saved),
        **arguments(saved, _MOMENTS | _VOXEL_SET),
    )


def _domains_from_groups(saved: Group, sets: list[Group]) -> list[fitted.Domain]:
    members = [_unstack(each, _MEMBERS) for each in sets]
    for each, own in zip(sets, members, strict=True):
        if "target_scatter" in each:
            for member, sums in zip(own, _unstack(each, _RANDOM_SLOPES), strict=True):
                member["own"] = OwnEffect(**sums)
    return [
        fitted.Domain(**row, **members[row["space"]].pop(0)) for row in _unstack(saved, _DOMAINS)
    ]


def _stack(sources: list[Any], fields: dict[str, str]) -> Group:
    return {
        key: np.array([getattr(each, name) for each in sources]) for name, key in fields.items()
    }


def _unstack(saved: Group, fields: dict[str, str]) -> list[dict[str, Any]]:
    columns = [a.tolist() if a.ndim == 1 else a for a in arguments(saved, fields).values()]
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
