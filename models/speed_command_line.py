"""Time and peak memory of whole commands, start-up and figures included, cold and warm.

Cold is the first use after installing: numba has nothing cached, and compiles.
"""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.harness import report
from models.noise_files import GRID_5MM, write_runs, write_tables


def measure(name, arguments, scratch):
    command = [Path(sys.executable).with_name("bayes-fmri"), *map(str, arguments)]
    if arguments[0] != "--help":
        command += ["--output", scratch / arguments[0], "--overwrite"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(scratch / "numba")}
    start, peak = time.perf_counter(), 0
    with (scratch / "log").open("w") as log:
        process = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
    assert process.returncode == 0, (scratch / "log").read_text()
    return {"command": name, "seconds": time.perf_counter() - start, "peak (MB)": peak / 1e6}


def commands(scratch):
    yield "--help", ["--help"]

    write_runs(scratch / "small", 4, (40, 20, 1), 120)
    write_runs(scratch / "usual", 10, GRID_5MM, 100)
    write_runs(scratch / "large", 100, GRID_5MM, 100)

    def decode(size, *options):
        return ["decode", scratch / size, "--mask", scratch / size / "mask.nii.gz", *options]

    small = decode("small", "--leave-out", "subject")
    usual = decode("usual", "--leave-out", "subject", "--folds", 5)
    yield "decode, 4 subjects x 800 voxels, cold", small
    yield "the same, warm", small
    yield "decode --folds 5, 10 subjects x 14,586 voxels", usual
    yield "predict, the same 10", ["predict", scratch / "decode/model.nc", scratch / "usual"]
    yield "decode --stream, 100 such subjects", decode("large", "--stream")

    sizes = (20, 200, 100), (200, 200, 100), (2000, 200, 100), (2, 50_000, 25), (2000, 100, 12)
    for number, size in enumerate(sizes):
        write_tables(scratch / f"tables{number}", *size)
        name = "mine, {:,} tables of {:,} x {}".format(*size)
        if number == 0:
            yield f"{name}, cold", ["mine", scratch / "tables0"]
        yield "the same, warm" if number == 0 else name, ["mine", scratch / f"tables{number}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        report("The command line", [measure(*command, scratch) for command in commands(scratch)])
