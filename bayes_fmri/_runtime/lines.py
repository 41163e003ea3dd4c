"""Work space in which no vector straddles two cache lines, which would double its loads."""

import numpy as np

from bayes_fmri._runtime.arrays import Array
from bayes_fmri._runtime.kernels import kernel
from bayes_fmri._runtime.lanes import LANES, LINE_BYTES


@kernel()
def vector_tables(count: int, n_vectors: int) -> Array:
    """Uninitialised float32 of shape (count, n_vectors * LANES) that starts on a cache line."""
    size = count * n_vectors * LANES
    memory = np.empty(size + LINE_BYTES // 4, np.float32)
    first = -np.int64(memory.ctypes.data) % LINE_BYTES // 4
    return memory[first : first + size].reshape(count, n_vectors * LANES)
