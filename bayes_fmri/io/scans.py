"""From files of region time series, or images and an atlas, to `Scans`."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.arguments import check_choice
from bayes_fmri.io import bids
from bayes_fmri.io.atlases import check_atlas_space
from bayes_fmri.io.cleaning import (
    Nuisance,
    Preprocessing,
    clean,
    find_confounds,
    find_motion,
    find_outliers,
    is_auto,
    nuisance_basis,
    read_nuisance,
    read_outliers,
    with_global_signal,
)
from bayes_fmri.io.delimited import TINY_BYTES, all_nan
from bayes_fmri.io.files import FileError, Summary, is_path, map_files, name_of, naming
from bayes_fmri.io.images import Image, is_image
from bayes_fmri.io.labels import per_file
from bayes_fmri.io.layout import Layout
from bayes_fmri.io.masks import build_space
from bayes_fmri.io.pairing import pair
from bayes_fmri.io.participants import join_participants
from bayes_fmri.io.regions import ScansFromFiles, Series, all_regions, line_up
from bayes_fmri.io.series import ORIENTATIONS, at_even_steps, read_series
from bayes_fmri.io.space import FILL, Space
from bayes_fmri.io.tables import are_codes, find_column
from bayes_fmri.io.timing import Clock, listed_times, repetition_time

_CLEANING = {"confound_columns", "global_signal", "high_pass", "detrend", "standardize"}


@dataclass(frozen=True)
class ScanFile:
    """Everything needed to read one scan, here or on another machine."""

    source: Any
    name: str
    #: For an image, its regions and the image itself.
    space: Space | None
    image: Image | None
    confounds: Any
    displacement: Any
    outliers: Any
    clock: Clock
    tr: float | None
    start_time: float | None
    override_tr: bool
    orientation: str | None
    variable: str | None
    settings: Preprocessing

    def read(self) -> Series:
        """Read, clean and censor the scan."""
        summary, sidecar = Summary(), self.clock.own
        with naming(self.name):
            values, regions = self._values()
            tr = repetition_time(sidecar, self.image, self.tr, self.override_tr)
            flagged = read_outliers(self.outliers, len(values), self.name)
            if len(flagged) > len(values):
                rows = np.cumsum(~flagged) - 1
                values = np.where(flagged[:, None], np.nan, values[rows])
            times = None if tr is None else tr * np.arange(len(values))
            if tr is None and sidecar.get("VolumeTiming"):
                times = listed_times(sidecar, len(values))
            nuisance = read_nuisance(
                self.confounds, len(values), self.settings, self.name, summary, self.displacement
            )
            censored = nuisance.censored | flagged | all_nan(values)
            sizes = None if self.space is None else self.space.sizes
            nuisance = with_global_signal(replace(nuisance, censored=censored), values, sizes)
            values = _cleaned(values, nuisance, times, self.settings)
        start = self._start(len(values))
        if tr is None and times is not None:  # The pauses of a sparse design become gaps.
            values = at_even_steps(values, times)
            censored = at_even_steps(censored[:, None] * 1.0, times)[:, 0] != 0
            step = (times[-1] - times[0]) / (len(values) - 1)
            tr = float(step) if np.isclose(step, np.diff(times).min(), rtol=0.1) else None
        summary["Timing", f"scan(s) at a TR of {tr:g} s" if tr else "scan(s) of unknown TR"] += 1
        summary["Left out", "censored volume(s)"] += int(censored.sum())
        return Series(self.name, values, regions, tr, start, censored, summary)

    def _start(self, n_volumes: int) -> float:
        """NaN if the files leave it open, which matters only once events are placed."""
        if self.start_time is not None:
            return self.start_time
        try:
            return float(self.clock.times(n_volumes, self.image, self.tr, self.override_tr)[0][0])
        except ValueError:
            return np.nan

    def _values(self) -> tuple[Array, Sequence[Hashable] | None]:
        if self.space is None or self.image is None:
            values, regions = read_series(self.source, self.orientation, self.variable)
            # A region outside the field of view is zero throughout.
            zeros = np.flatnonzero(values[0] == 0)
            values[:, zeros[~values[:, zeros].any(axis=0)]] = np.nan
            if np.fmin.reduce(values, axis=None) <= max(FILL[1:]):
                values[are_codes(values)] = np.nan
        elif self.image.n_volumes < 2 or (self.image.holds_maps and self.tr is None):
            raise ValueError("it holds one map or estimates, not a time series.")
        else:
            # A whole surface has no field of view: its medial wall is flat, as the file has it.
            regions = self.space.features.tolist()
            is_whole = self.image.grid.kind == "GIFTI" and len(regions) == self.image.grid.size
            values = self.space.read(self.image, keep_zeros=is_whole)
        if np.isinf(values).any():
            raise ValueError(f"volume {np.argwhere(np.isinf(values))[0, 0]} is infinite.")
        return values, regions


def read_scans(
    paths: Any,
    *,
    participants: Any = None,
    atlas: Any = None,
    orientation: str | None = None,
    tr: Any = None,
    max_fd: float | None = None,
    regions: Iterable[Hashable] | None = None,
    n_jobs: int | None = None,
    **options: Any,
) -> ScansFromFiles:
    """Read region time series from tables, arrays, or images with an atlas.

    Regions align by label: one that a scan lacks is NaN there.

    Parameters
    ----------
    paths : path, image, folder, wildcard, or a list of them
        TSV, CSV, .1D or whitespace text, .npy, .mat, CIFTI parcel series, GIFTI, or NIfTI and
        dense CIFTI with an atlas. A folder is searched for XCP-D's tables or fMRIPrep's runs.
    participants : path or DataFrame, optional
        A table with a row per person, joined by id into ``scans.metadata``.
    atlas : path, image, integer array, or an atlas fetched by nilearn, optional
        The regions to average images within. A NIfTI atlas is resampled to each image's grid.
    orientation : {"time-by-regions", "regions-by-time"}, optional
        Needed for a table or array that has no region names.
    tr : float, sequence or str, optional
        Seconds per volume: one for all, one per file (in order, or a Series by file or id), or
        a column of ``participants``. By default what headers and sidecars say, if anything.
    max_fd : float, optional
        Censor volumes whose framewise displacement exceeds this many millimetres.
    regions : sequence, optional
        Names for the regions of files that have none; for other files, the regions to keep.
    n_jobs : int, optional
        Files read at once; by default up to four. A joblib backend in force is used.

    Other Parameters
    ----------------
    ids : sequence, optional
        Whose each scan is. By default the name's ``sub-`` label, or the id of ``participants``
        that stands as a word in the name of the file or its folder.
    id_column : str, optional
        The column of ``participants`` that holds ids, if it has no usual name.
    variable : str, optional
        The variable to read from a .mat file that holds several tables.
    displacement : path, array, or a list of them, optional
        Each scan's framewise displacement, for ``max_fd``. By default it comes from
        ``confounds``, or from the fMRIPrep or XCP-D table beside the file.
    confounds : "auto", None, path, table, or a list of them, default "auto"
        Tables to regress out. "auto" takes fMRIPrep's for images that need an atlas.
    detrend, standardize : bool, default False
        Remove a line from each region, and z-score it.
    mask, atlas_labels, select, confound_columns, global_signal, high_pass, override_tr
        As in `read_trials`.
    start_time : float, sequence, or Series by file or id, optional
        Likewise; ``split_blocks`` places events by it.

    Returns
    -------
    Scans
        With a ``summary`` of what was found, used and left out, which ``print`` shows.

    Examples
    --------
    >>> table = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)), columns=["PCC", "mPFC"])
    >>> table.to_csv("sub-01_rest.csv", index=False)
    >>> scans = read_scans("sub-*_rest.csv", tr=2.0)
    >>> scans.regions, scans.metadata["subject"].tolist()
    (('PCC', 'mPFC'), ['sub-01'])
    """
    files, metadata, summary = plan_scans(
        paths,
        participants=participants,
        atlas=atlas,
        orientation=orientation,
        tr=tr,
        max_fd=max_fd,
        **options,
    )
    tiny = all(file.image is None and file.source.stat().st_size < TINY_BYTES for file in files)
    series = list(map_files(ScanFile.read, files, "Reading scans", n_jobs, tiny))
    scans = line_up(series, metadata, all_regions([one.outline for one in series], regions))
    for one, values in zip(series, scans, strict=True):
        summary.update(one.summary)
        summary["Missing", "regional series"] += int(all_nan(values.T).sum())
    scans.summary, scans.preprocessing = summary, files[0].settings
    return scans


def plan_scans(
    paths: Any,
    *,
    participants: Any = None,
    ids: Any = None,
    id_column: str | None = None,
    atlas: Any = None,
    atlas_labels: Any = None,
    mask: Any = None,
    select: Mapping[str, Any] | None = None,
    orientation: str | None = None,
    variable: str | None = None,
    tr: Any = None,
    override_tr: bool = False,
    start_time: Any = None,
    confounds: Any = "auto",
    displacement: Any = None,
    max_fd: float | None = None,
    **cleaning: Any,
) -> tuple[list[ScanFile], pd.DataFrame, Summary]:
    """The files that `read_scans` reads, a row of metadata for each, and what was found."""
    if unknown := cleaning.keys() - _CLEANING:
        raise TypeError(f"read_scans has no option {min(unknown)!r}.")
    if orientation is not None:
        check_choice("orientation", orientation, ORIENTATIONS)
    if displacement is not None and max_fd is None:
        raise ValueError("displacement needs max_fd, the millimetres above which to censor.")
    settings = replace(Preprocessing(detrend=False, standardize=False, max_fd=max_fd), **cleaning)
    kinds = [bids.BOLD] if atlas is not None else [*zip(bids.TIME_SERIES), bids.BOLD]
    layout = Layout()
    sources = layout.expand(paths, kinds, select)
    if not all(is_path(source) or is_image(source) for source in sources):
        raise TypeError("read_scans takes files or images. For arrays, use Scans(arrays).")
    names = [name_of(source, f"Scan {position}") for position, source in enumerate(sources)]
    metadata = _metadata(sources, ids, participants, id_column, layout.summary)
    if isinstance(tr, str):
        if (column := find_column(metadata, tr)) is None:
            raise ValueError(f"tr={tr!r} is no column of the participants table: {list(metadata)}.")
        tr = [float(seconds) for seconds in metadata[column].fillna(np.nan)]
    spaces, images = zip(*_open_images(sources, names, mask, atlas, atlas_labels), strict=True)
    if atlas is not None:
        check_atlas_space(atlas, sources, list(images))
    elif is_auto(confounds):
        confounds = None  # Region series come from a pipeline that has cleaned them already.
    tables = find_confounds(sources, confounds, layout)
    if displacement is not None:
        one_scan = not is_path(displacement) and all(isinstance(n, Real) for n in displacement)
        given = [displacement] if one_scan else displacement
        motion = pair(sources, given, "displacement", bids.MOTION)
    else:
        motion = [max_fd and find_motion(one, tables[n], layout) for n, one in enumerate(sources)]
    outliers = [find_outliers(source, layout) for source in sources]
    timing = (
        [Clock.read(source, layout) for source in sources],
        per_file(tr, sources, metadata, "tr"),
        per_file(start_time, sources, metadata, "start_time"),
    )
    own = zip(sources, names, spaces, images, tables, motion, outliers, *timing, strict=True)
    shared = (override_tr, orientation, variable, settings)
    return [ScanFile(*each + shared) for each in own], metadata, layout.summary


def _metadata(
    sources: list[Any], ids: Any, participants: Any, id_column: str | None, summary: Summary
) -> Any:
    metadata = bids.describe(sources)
    if ids is not None:
        metadata["subject"] = per_file([ids] if np.isscalar(ids) else ids, sources, metadata, "ids")
    bids.refuse_duplicates(sources, metadata)
    if participants is not None:
        metadata = join_participants(metadata, sources, participants, id_column, summary)
    metadata = bids.with_acquisitions(metadata, sources)
    if "run" in metadata and metadata["run"].notna().all():
        metadata["run"] = metadata["run"].tolist()
    return metadata.assign(file=[str(source) if is_path(source) else None for source in sources])


def _open_images(
    sources: list[Any], names: list[str], mask: Any, atlas: Any, atlas_labels: Any
) -> Iterator[tuple[Space | None, Image | None]]:
    """Each image with its regions. The atlas is resampled once per distinct grid."""
    built: list[Space] = []
    for source, name in zip(sources, names, strict=True):
        if not is_image(source):
            if atlas is not None or mask is not None:
                raise FileError(f"{name}: this is no image, so atlas and mask do not apply.")
            yield None, None
            continue
        image = Image(source, name)
        has_regions = image.grid.has_parcels or image.grid.kind == "GIFTI"
        if atlas is None and mask is None and not has_regions:
            raise FileError(f"{name}: this holds voxels or vertices. Pass atlas= to get regions.")
        space = next((old for old in built if not old.grid.difference(image.grid)), None)
        if space is None:
            built.append(space := build_space(image, mask, atlas, atlas_labels))
        yield space, image.on(space.grid)


def _cleaned(
    values: Array, nuisance: Nuisance, times: Array | None, settings: Preprocessing
) -> Array:
    if not any(
        [nuisance.regressors.size, settings.detrend, settings.standardize, settings.high_pass]
    ):
        return values
    usable = np.isfinite(values) & ~nuisance.censored[:, None]
    cleaned = np.full_like(values, np.nan)
    # Regions with gaps of their own are fitted on the volumes that they have.
    patterns, which = np.unique(usable, axis=1, return_inverse=True)
    for number, kept in enumerate(patterns.T):
        if kept.any():
            basis = nuisance_basis(nuisance.regressors, kept, times, settings)
            cleaned[:, which == number] = clean(values[:, which == number], basis, kept, settings)
    return cleaned
