"""Time and peak memory of whole commands, start-up and report included."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from typer.testing import CliRunner

from bayes_fmri.cli import app
from benchmarks.harness import report, seconds
from models.noise_files import GRID_5MM, write_maps, write_runs, write_tables

# Subjects, the grid, and regions.
SIZES = {"small": (5, (40, 20, 1), 20), "usual": (5, GRID_5MM, 100), "large": (50, GRID_5MM, 100)}


def measure(name, arguments, scratch, **environment):
    output = scratch / arguments[0]
    command = [Path(sys.executable).with_name("bayes-fmri"), *arguments, "--output", output]
    command += ["--overwrite"] * (arguments[0] != "demo")
    start, peak = time.perf_counter(), 0
    with (scratch / "log").open("w") as log:
        options = {"env": os.environ | environment, "stdout": log, "stderr": subprocess.STDOUT}
        process = psutil.Popen([*map(str, command)], **options)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            time.sleep(0.1)
    assert process.returncode == 0, (scratch / "log").read_text()
    row = {"command": name, "seconds": time.perf_counter() - start, "peak (MB)": peak / 1e6}
    with suppress(FileNotFoundError, KeyError):
        row["report (s)"] = json.loads((output / "record.json").read_text())["report_seconds"]
    return row


def commands(scratch, size, n_subjects, shape, n_regions):
    """Each command at one size. ``predict`` applies what ``decode`` has just saved."""
    write_runs(folder := scratch / size, n_subjects, shape, 100)
    write_tables(tables := scratch / f"{size} tables", 10 * n_subjects, 200, n_regions)
    maps = write_maps(scratch / f"{size}.nii", 3 * n_subjects, shape)
    runs = [folder, "--mask", folder / "mask.nii.gz", "--leave-out", "subject", "--folds", 5]
    yield "decode", ["decode", *runs]
    yield "predict", ["predict", scratch / "decode/model.nc", folder]
    yield "searchlight", ["searchlight", *runs, "--radius", 2]
    yield "maps", ["maps", maps]
    yield "mine", ["mine", tables]


def in_this_process(name, arguments, scratch):
    """A small command is nearly all start-up, so it is timed without. It compiles the kernels."""

    def call():
        options = [*arguments, "--output", scratch / name, "--overwrite"]
        run = CliRunner().invoke(app, [*map(str, options)])
        assert run.exit_code == 0, run.output

    return {"command": name, "seconds without start-up": seconds(call, 1)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for size in sys.argv[1:] or SIZES:
            timer = in_this_process if size == "small" else measure
            rows = [timer(*one, Path(folder)) for one in commands(Path(folder), size, *SIZES[size])]
            report(f"The commands, {size}", rows)
