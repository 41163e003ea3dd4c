"""Run the Python blocks of Markdown pages: ``python -m benchmarks.examples README.md docs/*.md``.

A page's blocks run in order, in one namespace and a scratch folder. Blocks fenced as ``py`` are
illustrations that need the reader's own files or cluster, and are not run.
"""

import contextlib
import io
import re
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import matplotlib.pyplot as plt

BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def run_page(path):
    """Run one page and return how many blocks it has."""
    text, namespace = path.read_text(encoding="utf-8"), {"__name__": "example"}
    blocks = list(BLOCK.finditer(text))
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        for block in blocks:
            # Padding makes a traceback's line numbers those of the page.
            source = "\n" * text.count("\n", 0, block.start(1)) + textwrap.dedent(block[1])
            exec(compile(source, str(path), "exec"), namespace)
    plt.close("all")
    return len(blocks)


if __name__ == "__main__":
    plt.switch_backend("Agg")
    for name in sys.argv[1:]:
        start = time.perf_counter()
        count = run_page(Path(name).resolve())
        print(f"{name}: {count} blocks ran in {time.perf_counter() - start:.0f} s", flush=True)
