"""Execute notebooks: ``python -m benchmarks.notebooks [--write] notebooks/*.ipynb``."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient


def execute(path, write):
    """Run one notebook in a scratch folder and, if ``write``, store its outputs."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as scratch:
        resources = {"metadata": {"path": scratch}}
        NotebookClient(notebook, timeout=900, resources=resources, record_timing=False).execute()
    if write:
        nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="store the outputs in the notebook")
    arguments = parser.parse_args()
    os.environ.pop("MPLBACKEND", None)  # The kernel must choose its inline backend.
    for path in arguments.paths:
        start = time.perf_counter()
        execute(path, arguments.write)
        print(f"{path} ran in {time.perf_counter() - start:.0f} s", flush=True)
