"""NIfTI, CIFTI and GIFTI files behind one face: a grid of locations and volumes over it."""

import io
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.cifti2.cifti2 import Cifti2Header, Cifti2Image
from nibabel.cifti2.cifti2_axes import LabelAxis, ScalarAxis, SeriesAxis
from nibabel.cifti2.parse_cifti2 import Cifti2Extension
from nibabel.gifti.gifti import GiftiDataArray, GiftiImage, GiftiMetaData

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import blocks
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.io.bids import modern_name
from bayes_fmri.io.files import MOST_COMPRESSION, FileError, decoding, is_path, name_of

_KIND = "a NIfTI, CIFTI or GIFTI image"
_CHUNK_BYTES = 2**21
_MOST_LOCATIONS = 2**30  # A whole head at 0.25 mm has 2**29 voxels.
_SECONDS = {"sec": 1.0, "unknown": 1.0, "msec": 1e-3, "usec": 1e-6}
_CIFTI_LOCATIONS = ("CIFTI_INDEX_TYPE_BRAIN_MODELS", "CIFTI_INDEX_TYPE_PARCELS")
_STRUCTURE = "AnatomicalStructurePrimary"
_STATISTICS = (*range(2, 25), 1001)  # NIfTI's intent codes for test statistics and estimates.
_MAP_WORDS = re.compile(
    r"(?i)(^|[_\d]|desc-)(beta(s|series)?|copes?|[tz]stats?|statmap|ls[as])(?![a-z])"
)


@dataclass(frozen=True, eq=False)
class Grid:
    """Where an image's values lie. Locations are numbered as a file stores them.

    Attributes
    ----------
    kind : {"NIfTI", "CIFTI", "GIFTI"}
    shape : tuple of int
        Three voxel counts, or the number of grayordinates, parcels or vertices.
    affine : array of shape (4, 4), for NIfTI
    anatomy : bytes, str or int
        A CIFTI header, the structure of a GIFTI surface, or a NIfTI file's ``sform_code``.
    """

    kind: str
    shape: tuple[int, ...]
    affine: Array | None = None
    anatomy: Any = None

    @property
    def size(self) -> int:
        """The number of locations."""
        return math.prod(self.shape)

    @cached_property
    def axis(self) -> Any:
        """The brain models or parcels of a CIFTI grid."""
        return Cifti2Extension.from_bytes(self.anatomy).get_object().get_axis(1)

    @property
    def has_parcels(self) -> bool:
        """Whether the locations are CIFTI parcels rather than voxels or vertices."""
        return self.kind == "CIFTI" and _CIFTI_LOCATIONS[1].encode() in self.anatomy

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "axis"}

    def difference(self, other: "Grid") -> str | None:
        """How ``other`` differs, in words, or None if it is the same grid."""
        if self.kind != other.kind:
            return f"{other.kind} against {self.kind}"
        if self.shape != other.shape:
            return f"shape {other.shape} against {self.shape}"
        if self.affine is not None and other.affine is not None:
            # Headers hold float32, and tools round quaternions and offsets differently.
            if not np.allclose(self.affine, other.affine, rtol=1e-6, atol=1e-4):
                theirs, ours = (np.round(a[:3], 4).tolist() for a in (other.affine, self.affine))
                return f"affine {theirs} against {ours}"
        elif self.anatomy and other.anatomy and self.anatomy != other.anatomy:
            if self.kind == "GIFTI":
                return f"surface {other.anatomy} against {self.anatomy}"
            if self.axis != other.axis:
                return "other grayordinates or parcels"
        return None

    def names(self, locations: Array) -> list[str]:
        """A name for each location that tells it from those of any other mask on the grid."""
        if self.kind == "NIfTI":
            i, j, k = (axis.tolist() for axis in np.unravel_index(locations, self.shape, "F"))
            return [f"{x}_{y}_{z}" for x, y, z in zip(i, j, k, strict=True)]
        if self.has_parcels:
            return list(self.axis.name[locations].tolist())
        word = "vertex" if self.kind == "GIFTI" else "grayordinate"
        return [f"{word}_{location}" for location in locations.tolist()]

    def to_image(self, values: Array, names: list[str] | None) -> Any:
        """An image of (maps, locations) ``values``; one map with no names gives a 3-D volume."""
        if self.kind == "NIfTI":
            shape = (*self.shape, len(values)) if names else self.shape
            image: Any = nib.Nifti1Image(values.T.reshape(shape, order="F"), self.affine)
            image.set_sform(self.affine, self.anatomy or "aligned")
            image.header.set_xyzt_units("mm")
            return image
        names = names or ["map"]
        if self.kind == "CIFTI":
            image = Cifti2Image(values, (ScalarAxis(names), self.axis))
            image.nifti_header.set_intent(
                "ConnParcelScalr" if self.has_parcels else "ConnDenseScalar"
            )
            return image
        arrays = [
            GiftiDataArray(row, meta={"Name": name})
            for row, name in zip(values, names, strict=True)
        ]
        meta = GiftiMetaData({_STRUCTURE: self.anatomy} if self.anatomy else {})
        return GiftiImage(darrays=arrays, meta=meta)

    @property
    def extension(self) -> str:
        """How the name of a file made by `to_image` should end."""
        if self.kind == "CIFTI":
            return ".pscalar.nii" if self.has_parcels else ".dscalar.nii"
        return ".nii.gz" if self.kind == "NIfTI" else ".func.gii"


def is_image(source: Any) -> bool:
    """Whether ``source`` is a nibabel image, or has the name of an image file."""
    if is_path(source):
        name = str(source).lower().removesuffix(".gz")
        return name.endswith((".nii", ".gii", ".img", ".hdr", ".mgz"))
    return isinstance(source, nib.filebasedimages.FileBasedImage)


def _is_gzipped(path: Path) -> bool:
    return path.suffix.lower().endswith("gz")


class Image:
    """An image whose header has been read and checked.

    Attributes
    ----------
    name : str
    grid : Grid
    n_volumes : int
    tr : float or None
        Seconds per volume, if the header states them.
    start : float
        The time of the first volume, if the header states it.
    holds_maps : bool
        Whether the header or the name says that the volumes are estimates, not times.
    frame : int
        NIfTI's code for the coordinates: 1 for the scanner's, and 3 or more for a template's.
    region_names : dict of int to str
        The label table of a CIFTI or GIFTI atlas.
    """

    def __init__(self, source: Any, role: str = "the image") -> None:
        self.name = name_of(source, role)
        if not is_path(source) and not is_image(source):
            raise TypeError(f"{role} is a {type(source).__name__}, not a path or a nibabel image.")
        self.tr: float | None = None
        self.start, self.holds_maps, self.frame = 0.0, False, 0
        self.region_names: dict[int, str] = {}
        self._path = Path(source).expanduser() if is_path(source) else None
        with decoding(self.name, _KIND):
            image: Any = source if self._path is None else nib.load(self._path)
            if isinstance(image, GiftiImage):
                self._describe_gifti(image)
            elif isinstance(image, Cifti2Image):
                self._describe_cifti(image)
            else:
                self._describe_nifti(image)
        self._check_size()
        name = modern_name(self._path.name) if self._path else ""
        self.holds_maps = "_bold." not in name and (
            self.holds_maps or bool(_MAP_WORDS.search(name))
        )

    def _describe_nifti(self, image: Any) -> None:
        shape, header = image.shape, image.header
        # AFNI puts maps on the fifth axis.
        if len(shape) < 3 or sum(length != 1 for length in shape[3:]) > 1:
            raise FileError(f"{self.name}: shape {shape} is neither a volume nor a series of them.")
        is_nifti = isinstance(header, nib.Nifti1Header)
        code = int(header["sform_code"]) if is_nifti else 0
        self.grid = Grid("NIfTI", tuple(map(int, shape[:3])), np.array(image.affine), code)
        self.n_volumes, self._data = int(math.prod(shape[3:])), image.dataobj
        if is_nifti:
            self.frame = code or int(header["qform_code"])
            self.holds_maps = int(header["intent_code"]) in _STATISTICS
        if is_nifti and len(shape) > 3 and shape[3] > 1:
            step, unit = header["pixdim"][4], header.get_xyzt_units()[1]
            self.start = float(str(header["toffset"])) * _SECONDS.get(unit, 0)
            # A bare 1 is what libraries write when nobody gave them a TR.
            if step > 0 and unit in _SECONDS and (step, unit) != (1, "unknown"):
                self.tr = float(str(step)) * _SECONDS[unit]

    def _describe_cifti(self, image: Any) -> None:
        kinds = [image.header.get_index_map(n).indices_map_to_data_type for n in (0, 1)]
        if kinds[0] in _CIFTI_LOCATIONS or kinds[1] not in _CIFTI_LOCATIONS:
            raise FileError(f"{self.name}: this CIFTI file holds neither a time series nor maps.")
        header = Cifti2Header()
        header.matrix.append(ScalarAxis(["map"]).to_mapping(0))
        header.matrix.append(image.header.get_index_map(1))
        self.grid = Grid("CIFTI", (int(image.shape[1]),), None, header.to_xml())
        self.n_volumes, self._data = int(image.shape[0]), image.dataobj
        rows = image.header.get_axis(0)
        self.holds_maps = isinstance(rows, ScalarAxis)
        if isinstance(rows, SeriesAxis) and rows.unit == "SECOND" and rows.step > 0:
            self.tr, self.start = float(rows.step), float(rows.start)
        elif isinstance(rows, LabelAxis):
            self.region_names = {number: name for number, (name, _) in rows.label[0].items()}

    def _describe_gifti(self, image: Any) -> None:
        arrays = image.darrays
        if not arrays or image.get_arrays_from_intent("pointset"):
            raise FileError(f"{self.name}: this GIFTI file holds a mesh or nothing, not data.")
        self._data = np.column_stack([array.data for array in arrays]).T
        structure = image.meta.get(_STRUCTURE) or arrays[0].meta.get(_STRUCTURE)
        self.grid = Grid("GIFTI", self._data.shape[1:], None, structure)
        self.n_volumes = len(self._data)
        self.region_names = image.labeltable.get_labels_as_dict()
        if step := float(image.meta.get("TimeStep") or arrays[0].meta.get("TimeStep") or 0):
            # The format gives no unit: FreeSurfer writes milliseconds, and others seconds.
            self.tr = step / 1000 if step >= 50 else step

    def on(self, grid: Grid) -> "Image":
        """This image, made cheap to keep: it shares the equal ``grid`` and holds no file's data."""
        self.grid = grid
        if grid.kind == "GIFTI" and self._path is not None:
            self._data = None
        return self

    def _check_size(self) -> None:
        proxy = self._data
        if not isinstance(proxy, ArrayProxy) or not is_path(proxy.file_like):
            return
        shape = tuple(map(int, proxy.shape))
        claimed = math.prod(shape) * proxy.dtype.itemsize
        path = Path(str(proxy.file_like))
        held = path.stat().st_size
        room = held * MOST_COMPRESSION if _is_gzipped(path) else held - proxy.offset
        if claimed > room or min(shape) < 1 or self.grid.size > _MOST_LOCATIONS:
            raise FileError(
                f"{self.name}: the header claims shape {shape}, a size of {claimed:,} bytes, in a "
                f"file of {held:,}. The file is truncated or its header is damaged."
            )

    def chunks(self, locations: Array | None = None) -> Iterator[Array]:
        """Yield the values at ``locations`` as float32, a few volumes at a time."""
        with decoding(self.name, _KIND):
            for stored, slope, intercept in self._stored_chunks():
                if locations is None:
                    values = stored
                elif stored.flags.c_contiguous:
                    values = stored.take(locations, axis=1)
                else:  # CIFTI keeps each location's series together.
                    values = stored.T.take(locations, axis=0).T
                values = values.astype(np.float32, copy=False)
                yield values if (slope, intercept) == (1, 0) else values * slope + intercept

    def _stored_chunks(self) -> Iterator[tuple[Array, float, float]]:
        data = Image(self._path)._data if self._data is None else self._data
        if self.grid.kind != "NIfTI":
            yield np.asanyarray(data), 1, 0
            return
        spans = blocks(self.n_volumes, _CHUNK_BYTES // (4 * self.grid.size))
        # Subclasses scale in ways of their own, as AFNI's does volume by volume.
        if type(data) is not ArrayProxy or not is_path(data.file_like):
            series = np.asanyarray(data).reshape(*self.grid.shape, -1)
            for span in spans:
                yield series[..., span].T.reshape(-1, self.grid.size), 1, 0
            return
        path = Path(str(data.file_like))
        opener: Any = igzip.open if _is_gzipped(path) else io.open
        with opener(path, "rb") as stream:
            layout = ((self.grid.size, self.n_volumes), data.dtype, data.offset)
            volumes = ArrayProxy(stream, layout, mmap=False)
            for span in spans:
                yield volumes[:, span].T, float(data.slope), float(data.inter)
            stream.read(1)  # gzip verifies its checksum only on reaching the end.

    def read(self, locations: Array | None = None) -> Array:
        """All values at ``locations``, as a (volumes, locations) float32 array."""
        width = self.grid.size if locations is None else len(locations)
        require_memory(
            4.0 * self.n_volumes * width,
            f"{self.name}: {self.n_volumes:,} volumes of {width:,} values",
            "Use a smaller mask or an atlas.",
        )
        if self.grid.kind != "NIfTI" and locations is not None:
            (values,) = self.chunks(locations)
            return np.asarray(values)
        values = np.empty((self.n_volumes, width), np.float32)
        row = 0
        for chunk in self.chunks(locations):
            values[row : row + len(chunk)] = chunk
            row += len(chunk)
        return values
