"""A job's output folder: filled only when the job succeeds, with a record of how."""

import json
import logging
import platform
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

log = logging.getLogger("bayes_fmri")

RECORD = "record.json"
_PACKAGES = (
    "bayes-fmri",
    "nibabel",
    "nilearn",
    "numba",
    "numpy",
    "pandas",
    "scikit-learn",
    "scipy",
)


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
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield a scratch folder and the record, both of which reach ``output`` at the end.

    With ``overwrite``, the results of an earlier run of ``command`` go, and other files stay.
    """
    require_free(output, overwrite)
    existed = output.exists()
    output.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=output))
    record = {
        "command": command,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "working_folder": Path.cwd(),
        "seed": settings.get("seed"),
        "settings": dict(settings),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
    }
    try:
        yield scratch, record
        record["outputs"] = written = sorted(path.name for path in scratch.iterdir())
        (scratch / RECORD).write_text(json.dumps(record, indent=2, default=str), encoding="utf-8")
        require_free(output, overwrite)  # Another job may have finished there meanwhile.
        stale = _earlier_results(output, command).difference(written)
        for name in [*written, RECORD]:
            (scratch / name).replace(output / name)
        for path in output.iterdir():
            if path.name in stale:
                path.unlink()
        log.info("Wrote %d files to %s", len(written) + 1, output)
    finally:
        shutil.rmtree(scratch)
        if not existed:
            with suppress(OSError):  # It stays if it holds anything.
                output.rmdir()


def _earlier_results(output: Path, command: str) -> set[str]:
    try:
        record = json.loads((output / RECORD).read_text(encoding="utf-8"))
        return set(record["outputs"]) - {RECORD} if record["command"] == command else set()
    except (OSError, ValueError, KeyError, TypeError):
        return set()
