"""Effect maps, the table that describes them, and their first-level variances."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_fmri.data.roles import OCCASIONS, USUAL_NAMES, named
from bayes_fmri.io import bids
from bayes_fmri.io.betas import Betas, plan_betas
from bayes_fmri.io.cleaning import is_auto
from bayes_fmri.io.files import FileError, Summary, as_list, is_path
from bayes_fmri.io.images import Image
from bayes_fmri.io.labels import Selection, as_index, describe_images
from bayes_fmri.io.layout import Layout
from bayes_fmri.io.plan import Plan, choose_space
from bayes_fmri.io.space import Space
from bayes_fmri.io.trials import read_plan

# What BIDS derivatives, nilearn and FSL call an effect's variance.
_VARIANCE_NAMES = {
    "stat-effect(?!_?variance)": "stat-variance",
    "effect_size": "effect_variance",
    "(?<![a-z])cope": "varcope",
}
# As S01, subj_3 or p12, which may as well be a session or a site.
_LIKE_A_PERSON = re.compile(r"(?i)(?<![a-z0-9])(?:s|sub|subj|subject|pp?|participant)[-_]?\d+")
_REPEATS = "|".join(USUAL_NAMES["session"] + USUAL_NAMES["run"])
_AN_OCCASION = re.compile(rf"(?i)(?<![a-z])(?:ses-[a-z0-9]+|(?:{_REPEATS})[-_]?\d+)")
_ENDINGS = tuple(f"_stat-effect_statmap{end}" for end in (".nii", ".nii.gz", ".dscalar.nii"))


@dataclass(frozen=True, eq=False, repr=False)
class EffectMaps:
    """What `read_maps` returns: ``model.fit(maps.X, maps.table, sigma=maps.sigma)``.

    Attributes
    ----------
    X : DataFrame of shape (n_maps, n_features)
        Indexed by subject, run and so on, as far as they are known.
    table : DataFrame with n_maps rows
    sigma : DataFrame like ``X``, or None
        Standard errors: the roots of the variance maps.
    space : Space
    files : list of str
    summary : Summary

    Examples
    --------
    >>> import nibabel as nib
    >>> stack = nib.Nifti1Image(np.random.default_rng(0).normal(size=(2, 2, 2, 4)), np.eye(4))
    >>> maps = read_maps(stack)
    >>> maps.X.shape, maps.to_image(maps.X.mean()).shape
    ((4, 8), (2, 2, 2))
    """

    X: pd.DataFrame
    table: pd.DataFrame
    sigma: pd.DataFrame | None
    space: Space
    files: list[str]
    summary: Summary

    def to_image(self, values: Any, background: float = 0.0) -> Any:
        """Put per-feature values into an image of the kind read. See `Space.to_image`."""
        return self.space.to_image(values, background)

    def __repr__(self) -> str:
        return f"EffectMaps(maps: {len(self.X)}, {self.space})\n{self.summary}".rstrip()


def read_maps(
    images: Any,
    table: Any = None,
    *,
    variances: Any = "auto",
    mask: Any = None,
    metadata: Any = None,
    select: Mapping[str, Any] | None = None,
    keep_zeros: bool = False,
    n_jobs: int | None = None,
) -> EffectMaps:
    """Read first-level effect maps for a group model. They need no label.

    Parameters
    ----------
    images : path, image, wildcard, folder, or a list of them
        Maps or stacks of maps. A folder gives its ``*_stat-effect_statmap`` files.
    table : path or DataFrame, optional
        A row per map, or per person. Columns that name a file, subject, session or run say which.
    variances : "auto", None, or images in the order of ``images``
        "auto" takes those beside the maps: ``stat-variance`` for ``stat-effect``,
        ``effect_variance`` for ``effect_size``, or ``varcope`` for ``cope``. A value whose
        variance is zero or missing is missing.
    mask, metadata, select, keep_zeros, n_jobs
        As in `read_trials`.

    Examples
    --------
    >>> import nibabel as nib
    >>> for subject in (1, 2):
    ...     image = nib.Nifti1Image(np.full((2, 2, 2), float(subject)), np.eye(4))
    ...     image.to_filename(f"sub-{subject}_cope1.nii")
    >>> people = pd.DataFrame({"participant_id": ["sub-2", "sub-1"], "age": [31, 24]})
    >>> read_maps("sub-*_cope1.nii", people).table["age"].tolist()
    [24, 31]
    """
    layout = Layout()
    sources = layout.expand(images, [_ENDINGS], select)
    beside = {_variance_of(source) for source in sources} - {None}
    sources = [source for source in sources if not (is_path(source) and source in beside)]
    bids.refuse_duplicates(sources, None)
    opened = (Image(source, f"Image {number}") for number, source in enumerate(sources))
    space, checked = choose_space(sources, opened, mask, None, None, layout, keep_zeros)
    keep_zeros |= space.grid.kind != "NIfTI" and mask is None
    summary, choice = layout.summary, Selection(None, None, needs_labels=False)
    about = describe_images(sources, metadata, summary)
    parts, levels, rows, labels = plan_betas(
        sources, checked, table, about, choice, summary, keep_zeros
    )
    rows = rows.drop(columns=choice.name) if table is None else rows
    index = as_index(levels, rows)
    index = index.droplevel("trial") if index.nlevels > 1 else pd.RangeIndex(len(index))
    if "subject" not in index.names:
        _ask_for_people(sources, index)
    elif table is None and metadata is None and not select:
        _ask_for_contrast(sources, index)

    def read(parts: list[Betas]) -> pd.DataFrame:
        plan = Plan(space, [p for p in parts if len(p)], rows, labels.set_axis(index), summary)
        return read_plan(plan, n_jobs).X

    paired = dict(
        zip(map(id, checked), _variance_images(variances, sources, checked, space), strict=False)
    )
    others = [
        Betas([(paired[id(image)], chosen) for image, chosen in part.images], keep_zeros=True)
        for part in (parts if paired else ())
    ]
    X, sigma = read(parts), None
    if others:
        if (negative := ((squares := read(others)).to_numpy() < 0).any(axis=1)).any():
            names = [one.name for p in others for one, chosen in p.images for _ in chosen[chosen]]
            raise FileError(
                f"{names[negative.argmax()]}: it has negative values, so is no variance."
            )
        known = squares.to_numpy() > 0
        X, sigma = X.where(known), squares.where(known) ** 0.5
        summary["Files", "variance image(s)"] += len(paired)
    files = [name for part in (*parts, *others) for name in part.names]
    return EffectMaps(X, rows.set_axis(index), sigma, space, files, summary)


def _ask_for_people(sources: list[Any], index: pd.Index) -> None:
    """Refuse maps that seem to share a person. Counted as several people, they find too much."""
    paths, n_levels = list(map(str, filter(is_path, sources))), index.to_frame().nunique()
    ids = ["/".join(_LIKE_A_PERSON.findall(path)) for path in paths]
    stems = [_AN_OCCASION.sub("*", path) for path in paths]
    lasting = n_levels.drop(named(index.names, *OCCASIONS))
    for names, explained in ((ids, n_levels), (stems, lasting), (_crossed_ids(paths), lasting)):
        n_people = len(set(names))
        if 1 < n_people < len(names) and n_people not in set(explained):
            raise FileError(
                f"Several maps have {max(names, key=names.count)} in their paths, and may be one "
                "person's. Say whose each map is, in a subject column of the table."
            )


def _crossed_ids(paths: list[str]) -> list[str]:
    """The word with most values if it is crossed with the rest, as in AB01_pre and AB01_post.

    A short number at the end counts the people of a group, as in patient_01 and control_01.
    """
    words = pd.DataFrame([re.split(r"[\W_]+", path) for path in paths]).fillna("")
    rest = words.loc[:, words.nunique() > 1]
    if rest.shape[1] < 2:
        return []
    ids = rest.pop(place := rest.nunique().idxmax())
    is_count = place > rest.columns.max() and ids.str.fullmatch(r"\d{1,3}").all()
    is_crossed = len(rest.drop_duplicates()) == ids.value_counts().max()
    return ids.tolist() if is_crossed and not is_count else []


def _ask_for_contrast(sources: list[Any], index: pd.Index) -> None:
    """Refuse maps of one person that differ in more than the run. A model would average them."""
    stems = sorted({_AN_OCCASION.sub("*", str(path)) for path in filter(is_path, sources)})
    people = index.to_frame().drop(columns=named(index.names, *OCCASIONS)).drop_duplicates()
    if index.has_duplicates and len(stems) > len(people):
        raise FileError(
            "A person has several maps that may be different contrasts; the first paths are "
            f"{stems[0]} and {stems[1]}. Read one kind, or say what each map is in a table."
        )


def _variance_of(source: Any) -> Path | None:
    for effect, variance in _VARIANCE_NAMES.items() if is_path(source) else ():
        if (name := re.sub(effect, variance, source.name, count=1)) != source.name:
            return Path(source.with_name(name))
    return None


def _variance_images(
    given: Any, sources: list[Any], maps: list[Image], space: Space
) -> list[Image]:
    """One for each of the maps' images, or none."""
    if given is None:
        return []
    if is_auto(given):
        found: list[Any] = [_variance_of(source) for source in sources]
        lacking = [
            image for image, one in zip(maps, found, strict=True) if not (one and one.exists())
        ]
        if len(lacking) == len(maps):
            return []
        if lacking:
            raise FileError(
                f"{lacking[0].name}: it has no variance map beside it, and others do. Add it, or "
                "pass variances=None."
            )
    elif len(found := as_list(given)) != len(maps):
        raise ValueError(f"There are {len(found)} variance images for {len(maps)} of effects.")
    images = [space.admit(Image(one, "A variance image"), maps[0].name) for one in found]
    for source, other, effect, variance in zip(sources, found, maps, images, strict=True):
        keys = {key for key, _ in bids.identity(source) ^ bids.identity(other)}
        if effect.n_volumes != variance.n_volumes or keys & {"sub", "ses", "run"}:
            raise FileError(
                f"{variance.name}: it is listed as the variance of {effect.name}, but it has "
                "another subject, run or number of maps."
            )
    return images
