"""A simulated multi-subject task study whose truth is known."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import nibabel
import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter1d

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.arguments import check_count

# An ellipsoid of about the brain's size and place in MNI space, in mm.
_BRAIN_CENTRE = np.array([0.0, -18.0, 12.0])
_BRAIN_RADII = np.array([68.0, 86.0, 60.0])
_BLOB_RADIUS_MM = 36.0
_BLOBS_PER_CONDITION = 2
_DEVIATION_FWHM_MM = 20.0
_NETWORKS = 4
_NETWORK_FWHM_MM = 60.0
_NETWORK_SHARE = 0.15  # Of the noise variance.
_RUN_OFFSET_SD = 0.15


@dataclass(frozen=True, repr=False, eq=False)
class SimulatedStudy:
    """What ``simulate_study`` returns.

    Attributes
    ----------
    X : DataFrame of shape (trials, voxels)
        float32, indexed by ``subject`` and ``run``, after ``study`` if there are several.
        Columns are numbered in the order of ``mask``'s non-zero voxels.
    y : Series of shape (trials,)
        The condition of each trial.
    mask : nibabel.Nifti1Image
    coords : ndarray of shape (voxels, 3)
        Voxel centres in mm.
    mu : DataArray with dims (condition, feature)
        True population means, exactly zero outside each condition's active regions.
    theta : DataArray with dims (domain, condition, feature)
        True means of each subject.

    Examples
    --------
    >>> study = simulate_study(2, random_state=0)
    >>> study.to_image(study.mu.sel(condition="face")).shape
    (11, 15, 11)
    """

    X: pd.DataFrame
    y: pd.Series
    mask: nibabel.Nifti1Image
    coords: Array
    mu: xr.DataArray
    theta: xr.DataArray

    @property
    def domains(self) -> pd.DataFrame:
        """The index of ``X`` as a table, for ``domains=``."""
        return self.X.index.to_frame(index=False)

    def to_image(self, values: ArrayLike) -> nibabel.Nifti1Image:
        """Put one value per voxel back on the grid."""
        volume = np.zeros(self.mask.shape, dtype=np.float32)
        volume[np.asarray(self.mask.dataobj, dtype=bool)] = values
        return nibabel.Nifti1Image(volume, self.mask.affine)

    def __repr__(self) -> str:
        return (
            f"SimulatedStudy({self.theta.sizes['domain']} subjects, {len(self.X):,} trials, "
            f"{self.X.shape[1]:,} voxels, conditions {self.mu['condition'].values.tolist()})"
        )


def simulate_study(
    n_subjects: int = 12,
    *,
    n_studies: int = 1,
    n_runs: int = 4,
    n_trials: int = 4,
    conditions: Sequence[str] = ("face", "house"),
    voxel_size: float = 14.0,
    mask: nibabel.Nifti1Image | None = None,
    effect: float = 0.7,
    subject_sd: float = 0.1,
    offset_sd: float = 0.4,
    study_sd: float = 0.08,
    noise_fwhm: float = 16.0,
    random_state: Seed = None,
) -> SimulatedStudy:
    """Simulate single-trial activation patterns on a brain-shaped grid.

    Each condition activates two smooth regions. A study and a subject each add a smooth offset
    common to all conditions and a smooth deviation per condition; a run adds a small offset.
    Trial noise is locally smooth plus a few brain-wide networks, and its SD, about 1, varies
    between voxels and between subjects.

    Parameters
    ----------
    n_subjects : int
        In all, divided evenly among the studies. No label repeats across studies.
    n_studies, n_runs : int
    n_trials : int
        Per condition and run.
    conditions : sequence of str
    voxel_size : float
        In mm. 14 gives about 530 voxels, 8 about 2,900 and 4 about 23,000.
    mask : Nifti1Image, optional
        Voxels to simulate in, such as a real brain's, in place of an ellipsoid of ``voxel_size``.
    effect : float
        Peak population activation, in noise SDs like the next three.
    subject_sd : float
        SD of a subject's deviation per condition.
    offset_sd : float
        SD of a subject's offset.
    study_sd : float
        SD of a study's offset and of its deviation per condition, if there are several studies.
    noise_fwhm : float
        Smoothness of the local noise in mm; 0 makes it white.
    random_state : int, Generator or None

    Returns
    -------
    SimulatedStudy

    Examples
    --------
    >>> simulate_study(4, random_state=0)
    SimulatedStudy(4 subjects, 128 trials, 533 voxels, conditions ['face', 'house'])
    """
    counts = {"n_subjects": n_subjects, "n_studies": n_studies, "n_runs": n_runs}
    for name, count in (counts | {"n_trials": n_trials}).items():
        check_count(name, count, 1)
    if n_studies > n_subjects:
        raise ValueError(f"{n_subjects} subjects cannot fill {n_studies} studies.")
    if isinstance(conditions, str) or not 0 < len(set(conditions)) == len(conditions):
        raise ValueError(f"conditions={conditions!r} must be a list of distinct names.")
    if not 1 <= voxel_size <= _BLOB_RADIUS_MM:
        raise ValueError(f"voxel_size={voxel_size} must be from 1 to {_BLOB_RADIUS_MM:.0f} mm.")

    random = np.random.default_rng(random_state)
    mask = _ellipsoid(voxel_size) if mask is None else mask
    grid = _Grid(mask, random)
    n_conditions, n_voxels = len(conditions), len(grid.coords)
    per_run = n_conditions * n_trials
    require_memory(
        4.0 * n_voxels * n_subjects * (n_runs * per_run + 8 * n_conditions),
        "The simulated study",
        "Use a larger voxel_size, or fewer subjects or trials.",
    )

    mu = effect * np.stack([grid.blobs() for _ in conditions])
    study_of = np.arange(n_subjects) * n_studies // n_subjects
    theta = mu + grid.deviations(n_subjects, n_conditions, offset_sd, subject_sd)
    if n_studies > 1:
        theta += grid.deviations(n_studies, n_conditions, study_sd, study_sd)[study_of]

    networks = grid.fields(_NETWORKS, _NETWORK_FWHM_MM) * np.sqrt(_NETWORK_SHARE / _NETWORKS)
    noise_sd = np.exp(0.2 * grid.fields(1, _DEVIATION_FWHM_MM))
    noise_sd = noise_sd * np.exp(0.1 * random.standard_normal((n_subjects, 1)))
    labels = random.permuted(
        np.tile(np.arange(n_conditions), (n_subjects, n_runs, n_trials)), axis=2
    )
    X = np.empty((n_subjects, n_runs, per_run, n_voxels), dtype=np.float32)
    for subject, run in product(range(n_subjects), range(n_runs)):
        noise = np.sqrt(1 - _NETWORK_SHARE) * grid.fields(per_run, noise_fwhm)
        noise += random.standard_normal((per_run, _NETWORKS)) @ networks
        drift = _RUN_OFFSET_SD * grid.fields(1, _DEVIATION_FWHM_MM)
        X[subject, run] = theta[subject, labels[subject, run]] + drift + noise_sd[subject] * noise

    digits = max(2, len(str(n_subjects)))
    subjects = [f"sub-{number:0{digits}}" for number in range(1, n_subjects + 1)]
    levels = {
        "study": np.repeat([f"study-{study + 1}" for study in study_of], n_runs * per_run),
        "subject": np.repeat(subjects, n_runs * per_run),
        "run": np.tile(np.repeat(np.arange(1, n_runs + 1), per_run), n_subjects),
    }
    if n_studies == 1:
        del levels["study"]
    index = pd.MultiIndex.from_frame(pd.DataFrame(levels))
    axes = {"condition": list(conditions), "feature": np.arange(n_voxels)}
    return SimulatedStudy(
        X=pd.DataFrame(X.reshape(-1, n_voxels), index=index, copy=False),
        y=pd.Series(np.asarray(conditions)[labels.ravel()], index=index, name="condition"),
        mask=mask,
        coords=grid.coords,
        mu=xr.DataArray(mu, coords=axes),
        theta=xr.DataArray(theta, coords={"domain": subjects, **axes}),
    )


def _ellipsoid(voxel_size: float) -> nibabel.Nifti1Image:
    reach = np.ceil(_BRAIN_RADII / voxel_size).astype(int)
    offsets = (np.moveaxis(np.indices(2 * reach + 1), 0, -1) - reach) * voxel_size
    inside = np.linalg.norm(offsets / _BRAIN_RADII, axis=-1) <= 1
    affine = nibabel.affines.from_matvec(voxel_size * np.eye(3), _BRAIN_CENTRE - reach * voxel_size)
    return nibabel.Nifti1Image(inside.astype(np.uint8), affine)


class _Grid:
    """The voxels inside a mask, and random maps over them."""

    def __init__(self, mask: Any, random: np.random.Generator) -> None:
        if not isinstance(mask, nibabel.Nifti1Image) or mask.ndim != 3 or not np.any(mask.dataobj):
            raise ValueError("mask must be a 3-D NIfTI image with some voxels that are not zero.")
        self.inside, self.random = np.asarray(mask.dataobj, dtype=bool), random
        self.sides = nibabel.affines.voxel_sizes(mask.affine)
        self.coords = nibabel.affines.apply_affine(mask.affine, np.argwhere(self.inside))

    def fields(self, count: int, fwhm: float) -> Array:
        """Draw smooth Gaussian maps (count x voxels) with variance 1 at every voxel."""
        maps: Array = self.random.standard_normal((count, *self.inside.shape))
        if fwhm > 0:
            widths = fwhm / np.sqrt(8 * np.log(2)) / self.sides
            for length, width in zip(self.inside.shape, widths, strict=True):
                smoother = gaussian_filter1d(np.eye(length), width, mode="constant")
                # Each product moves the smoothed axis to the end, so three restore the order.
                maps = np.tensordot(maps, smoother / np.linalg.norm(smoother, axis=0), (1, 0))
        return np.asarray(maps[:, self.inside])

    def deviations(self, count: int, n_conditions: int, offset_sd: float, sd: float) -> Array:
        """Draw each domain's offset plus its deviations (count x conditions x voxels)."""
        scales = np.array([offset_sd] + [sd] * n_conditions)[:, None]
        maps = np.stack(
            [scales * self.fields(len(scales), _DEVIATION_FWHM_MM) for _ in range(count)]
        )
        return np.asarray(maps[:, :1] + maps[:, 1:])

    def blobs(self) -> Array:
        """Draw a map of raised-cosine bumps of height 1, zero elsewhere."""
        depth = np.linalg.norm((self.coords - _BRAIN_CENTRE) / _BRAIN_RADII, axis=1)
        deep = self.coords[depth < 0.8] if (depth < 0.8).any() else self.coords
        centres = self.random.choice(deep, _BLOBS_PER_CONDITION)
        distance = np.linalg.norm(self.coords - centres[:, None], axis=2).min(axis=0)
        return np.asarray(1 + np.cos(np.pi * np.minimum(distance / _BLOB_RADIUS_MM, 1))) / 2
