"""The disk cache, tried on a two-file package. A fresh import stands for a fresh process."""

import errno
import gc
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen

from bayes_fmri._runtime import compiler
from bayes_fmri._runtime.kernel_cache import KernelCache
from bayes_fmri._runtime.kernels import kernel

pytestmark = pytest.mark.skipif(bool(numba.config.DISABLE_JIT), reason="nothing is compiled")

INNER = """
from typing import NamedTuple
from bayes_fmri._runtime.kernels import kernel

SCALE = 10

class Pair(NamedTuple):
    first: int
    second: int

@kernel()
def shifted(x):
    return x + 1
"""
OUTER = """
from bayes_fmri._runtime.kernels import kernel
from toy import inner
from toy.inner import SCALE

@kernel()
def outer(pair):
    return SCALE * inner.shifted(pair.first)
"""
NAMESAKES = """
import sys
import numpy as np
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri._runtime.lanes import load, store

@kernel()
def double(x):
    store(x, 0, load(x, 0) + load(x, 0))

@kernel()
def square(x):
    store(x, 0, load(x, 0) * load(x, 0))

@kernel()
def doubles(x):
    double(x)

@kernel()
def squares(x):
    square(x)

@kernel()
def both(x):
    double(x)
    square(x)

x = np.full(32, 3, np.float32)
globals()[sys.argv[1]](x)
print(x[0])
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    """Returns a function of the inner file's text: the outer kernel's value, and if it was kept."""
    package = tmp_path / "toy"
    package.mkdir()
    (package / "outer.py").write_text(OUTER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def run(text=INNER):
        (package / "inner.py").write_text(text)
        importlib.invalidate_caches()
        try:
            module = importlib.import_module("toy.outer")
            return module.outer(module.inner.Pair(1, 5)), bool(module.outer.stats.cache_hits)
        finally:
            for name in "toy", "toy.inner", "toy.outer":
                sys.modules.pop(name, None)

    return run


def files(tmp_path):
    return {path: path.read_bytes() for path in (tmp_path / "cache").glob("*/*")}


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (("x + 1", "x + 2"), (30, False)),
        (("SCALE = 10", "SCALE = 7"), (14, False)),
        (("first: int\n    second", "second: int\n    first"), (60, False)),
        (("SCALE = 10", "UNUSED = 3\nSCALE = 10"), (20, True)),
    ],
)
def test_a_build_follows_what_it_uses_in_another_file(toy, tmp_path, edit, expected):
    assert toy() == (20, False)
    assert toy(INNER.replace(*edit)) == expected
    assert len(files(tmp_path)) == 2


def test_other_processors_and_checked_builds_never_share_a_file(toy, tmp_path, monkeypatch):
    """Each writes to an empty folder, as when all start at once; no name may be taken twice."""
    others = [
        (JITCPUCodegen, "magic_tuple", lambda _: ("triple", "another processor", "")),
        (numba.config, "BOUNDSCHECK", not numba.config.BOUNDSCHECK),
    ]
    written = {}
    for other in others:
        with monkeypatch.context() as patch:
            patch.setattr(*other)
            toy()
        written |= files(tmp_path)
        for path in files(tmp_path):
            path.unlink()
    for path, content in written.items():
        path.write_bytes(content)
    assert [toy(), toy()] == [(20, False), (20, True)]
    assert len(files(tmp_path)) == 6
    assert written.items() <= files(tmp_path).items()


def test_a_disk_that_fills_up_midway(toy, tmp_path, monkeypatch):
    def write_half(path, content, write=Path.write_bytes):
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    toy()
    before, edited = files(tmp_path), INNER.replace("x + 1", "x + 2")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_half)
        assert toy(edited) == (30, False)
    assert files(tmp_path) == before
    assert toy(edited) == (30, False)


def test_a_kept_part_serves_a_new_caller_and_python_gets_its_own_build(toy, tmp_path):
    toy()
    for path in files(tmp_path):
        if path.name.startswith("outer"):
            path.unlink()
    assert toy() == (20, False)
    shifted = importlib.import_module("toy.inner").shifted
    assert (shifted(1), shifted.stats.cache_hits) == (2, {})
    del sys.modules["toy"], sys.modules["toy.inner"]


def test_parts_from_different_processes_keep_their_own_namesakes(tmp_path):
    """The vectors' sum and product are one closure, compiled at the same point in each process."""
    (tmp_path / "namesakes.py").write_text(NAMESAKES)
    environment = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    for name, expected in [("doubles", "6.0"), ("squares", "9.0"), ("both", "36.0")]:
        command = [sys.executable, tmp_path / "namesakes.py", name]
        printed = subprocess.check_output(command, env=os.environ | environment, text=True)
        assert printed.strip() == expected


def test_kernels_leave_other_users_of_numba_alone(toy):
    toy()
    assert gc.isenabled()
    doubled = numba.njit(lambda x: 2 * x)
    assert doubled(2) == 4
    assert type(doubled.overloads[doubled.signatures[0]].library) is JITCodeLibrary


def test_copies_of_a_closure_keep_their_own_constants(tmp_path, monkeypatch):
    def times(factor):
        return kernel()(lambda x: factor * x)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert [times(2)(5), times(3)(5)] == [10, 15]


@pytest.mark.parametrize("ours", [compiler._Part, compiler._Whole, compiler.Kernel, KernelCache])
def test_numba_still_has_the_private_methods_that_are_replaced(ours):
    """One that numba renames would be passed over in silence."""
    theirs = next(base for base in ours.__mro__ if base.__module__.startswith("numba"))
    replaced = {name for name in vars(ours) if not name.startswith("__")}
    replaced -= {"unroll", "_pass_builder", "_path", "_checksum"}
    assert replaced <= set(dir(theirs))


def test_a_damaged_build_is_replaced(toy, tmp_path):
    toy()
    for path, content in files(tmp_path).items():
        path.write_bytes(content[:-1000] + bytes(1000))
    assert [toy(), toy()] == [(20, False), (20, True)]
