"""A job's output folder: filled only when the job succeeds, with a record of how."""

import hashlib
import json
import logging
import platform
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from bayes_fmri.data.graph import Graph
from bayes_fmri.io.files import abridged
from bayes_fmri.io.plan import Plan
from bayes_fmri.io.results import write_tsv
from bayes_fmri.io.space import Space
from bayes_fmri.plotting.maps import Canvas
from bayes_fmri.reports.assembly import report
from bayes_fmri.reports.maps import contrast_clusters
from bayes_fmri.reports.page import DIAGNOSTICS, RUN, SUMMARY, Facts, contrast_stem

log = logging.getLogger("bayes_fmri")

RECORD = "record.json"
_MOST_LISTED = 50
_P_VALUES = ("p_corrected", "q_value", "tail")
_PACKAGES = "bayes-fmri nibabel nilearn numba numpy pandas scikit-learn scipy"
_PIECES, _PIECE_BYTES = 37, 2**15  # A prime, so that the pieces fall on different slices.


@contextmanager
def drawing(what: str) -> Iterator[None]:
    """Turn any failure into a warning: the results took far longer than their pictures."""
    try:
        yield
    except Exception as error:
        log.warning("Warning: could not draw %s, but the results are complete: %r", what, error)


@dataclass(frozen=True)
class Results:
    """The scratch folder that a job writes to, and what will be its ``record.json``."""

    folder: Path
    record: dict[str, Any]

    def note(self, plan: Plan) -> Plan:
        """Record and print what is about to be read."""
        inputs, cleaning = [n for part in plan.parts for n in part.names], plan.space.preprocessing
        self.record.update(inputs=inputs, found=plan.summary.as_dict())
        self.record["preprocessing"] = cleaning and asdict(cleaning)
        sizes = (len(plan.table), len(plan.space.features), len(inputs))
        log.info("Reading %d trials of %d features from %d images\n%s", *sizes, plan.summary)
        return plan

    def write_images(self, maps: Mapping[str, Any], space: Space) -> None:
        """An image under each name. A p-value is 1 outside the mask, as 0 would pass any test."""
        for name, values in maps.items():
            space.write_image(values, self.folder / name, float(name.endswith(_P_VALUES)))

    def write_contrasts(self, contrasts: list[Any], canvas: Canvas) -> None:
        """Files are numbered, and a table says which is which: a name never enters a path."""
        rows, space, folder = [], canvas.where, self.folder
        for number, found in enumerate(contrasts, start=1):
            stem, count = contrast_stem(number), int(found["discovery"].sum())
            self.write_images({f"{stem}_{name}": found[name] for name in found}, space)
            if space.regions is not None or space.grid.has_parcels:
                write_tsv(found.to_dataframe(), folder / f"{stem}.tsv")
            if (clusters := contrast_clusters(found, canvas)) is not None:
                write_tsv(clusters, folder / f"{stem}_clusters.tsv")
            log.info("%s: %d discoveries", found.attrs["contrast"], count)
            about = {name: found.attrs[name] for name in ("contrast", "control")}
            rows.append({"files": stem, **about, "discoveries": count})
        if rows:
            write_tsv(pd.DataFrame(rows), folder / "contrasts.tsv")

    @drawing("the report")
    def write_report(self, *results: Any, mask: Any = None) -> None:
        """Write ``report.html`` with the job's warnings and settings, and its main figures."""
        log.info("Writing report.html")
        folder, record = self.folder, self.record
        started, page = time.perf_counter(), report(*results, mask=mask)
        if warned := record["warnings"]:
            page.add(SUMMARY, f"The run gave {len(warned)} warning(s): see Diagnostics.")
            page.sections[DIAGNOSTICS][:0] = warned[:_MOST_LISTED]
        settings = record["settings"].items()
        given = {k: abridged(v, _MOST_LISTED) if isinstance(v, list) else v for k, v in settings}
        about = {"command": f"bayes-fmri {record['command']}", "started": record["started"]}
        page.add(
            RUN,
            Facts(about),
            Facts(given, "Settings"),
            Facts({"read": abridged(record["inputs"], _MOST_LISTED)}, "Files"),
            Facts(record["versions"], "Versions"),
        )
        for name, content in page.files.items():
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
        page.save(folder / "report.html")
        record["report_seconds"] = round(time.perf_counter() - started, 2)


def require_free(output: Path, overwrite: bool) -> None:
    """Refuse a folder that holds anything, unless ``overwrite``."""
    if output.exists() and not output.is_dir():
        raise FileExistsError(f"{output} is a file. Give a folder as --output.")
    if not overwrite and output.exists() and any(output.glob("[!.]*")):
        raise FileExistsError(
            f"{output} is not empty. Choose another --output, or add --overwrite to replace "
            "earlier results."
        )


@contextmanager
def results_folder(
    output: Path, overwrite: bool, command: str, settings: Mapping[str, Any]
) -> Iterator[Results]:
    """Yield a scratch folder and the record, both of which reach ``output`` at the end.

    With ``overwrite``, the results of an earlier run of ``command`` go, and other files stay.
    """
    require_free(output, overwrite)
    existed = output.exists()
    output.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=output))
    record: dict[str, Any] = {
        "command": command,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "working_folder": Path.cwd(),
        "seed": settings.get("seed"),
        "settings": dict(settings),
        "versions": {"python": platform.python_version()},
    }
    record["versions"] |= {name: version(name) for name in _PACKAGES.split()}
    listener = _Warnings(record.setdefault("warnings", []))
    log.addHandler(listener)
    try:
        yield Results(scratch, record)
        record["outputs"] = written = sorted(path.name for path in scratch.iterdir())
        (scratch / RECORD).write_text(json.dumps(record, indent=2, default=str), encoding="utf-8")
        require_free(output, overwrite)  # Another job may have finished there meanwhile.
        earlier = read_record(output)
        stale = set(earlier.get("outputs", ()) if earlier.get("command") == command else ())
        for name in [*written, RECORD]:
            (scratch / name).replace(output / name)
        for path in output.iterdir():
            if path.name in stale - {*written, RECORD}:
                path.unlink()
        log.info("Wrote %d files to %s", len(written) + 1, output)
    finally:
        log.removeHandler(listener)
        shutil.rmtree(scratch)
        if not existed:
            with suppress(OSError):  # It stays if it holds anything.
                output.rmdir()


def fingerprint(path: str | Path) -> str:
    """Know a file again under any name, from its size and from pieces all through it."""
    size, digest = Path(path).stat().st_size, hashlib.sha256()
    with Path(path).open("rb") as file:
        for start in range(0, size, max(size // _PIECES, _PIECE_BYTES)):
            file.seek(start)
            digest.update(file.read(_PIECE_BYTES))
    return f"{size}-{digest.hexdigest()[:16]}"


def read_record(folder: Path) -> dict[str, Any]:
    """The record of the job that filled a folder; empty if there is none that can be read."""
    try:
        return dict(json.loads((folder / RECORD).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def neighbours(canvas: Canvas, option: str) -> Graph:
    """Which features touch, for an option that must know."""
    if canvas.graph is None:
        raise ValueError(
            f"{option} needs neighbours: NIfTI images and no atlas, or cortex alone with its "
            "meshes as --anatomy."
        )
    return canvas.graph


class _Warnings(logging.Handler):
    """Keeps each warning that the command prints, once."""

    def __init__(self, messages: list[str]) -> None:
        super().__init__(logging.WARNING)
        self.messages = messages

    def emit(self, record: logging.LogRecord) -> None:
        if record.getMessage() not in self.messages:
            self.messages.append(record.getMessage())
