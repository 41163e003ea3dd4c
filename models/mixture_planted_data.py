"""Subjects in clusters, with noise that is independent, smooth or dominated by a few sources."""

from types import SimpleNamespace

import numpy as np
from scipy.ndimage import gaussian_filter1d


def plant(
    sizes,
    n_features=100,
    n_trials=6,
    *,
    n_classes=2,
    common=0.1,
    pattern=0.4,
    baseline=0.0,
    own=0.15,
    smoothness=0,
    sources=(),
    gain=0.0,
    loudness=0.0,
    seed=0,
):
    """Training examples, the true clusters, and ``draw`` for more examples.

    ``common``, ``pattern``, ``baseline`` and ``own`` are SDs beside a trial noise of one.
    ``sources`` are the shares of the variance that whole-brain maps carry. ``gain`` and
    ``loudness`` are the SDs of the logarithms of a subject's signal and of its own variation.
    """
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    maps = rng.standard_normal((len(sources), n_features)) * np.sqrt(sources)[:, None]

    def field(*shape):
        values = rng.standard_normal((*shape, n_features))
        if smoothness:
            values = gaussian_filter1d(values, smoothness, mode="wrap")
            values *= (4 * np.pi * smoothness**2) ** 0.25
        return np.sqrt(1 - sum(sources)) * values + rng.standard_normal((*shape, len(maps))) @ maps

    centres = common * field(n_classes) + pattern * field(len(sizes), n_classes)
    centres += baseline * field(len(sizes), 1)
    gains, levels = np.exp([[gain], [loudness]] * rng.standard_normal((2, len(labels))))
    theta = own * (field(len(labels), n_classes) + 2 * field(len(labels), 1))
    theta = gains[:, None, None] * centres[labels] + levels[:, None, None] * theta

    def draw(n_trials):
        counts = np.broadcast_to(np.transpose(n_trials), (n_classes, len(labels))).T
        subject, y = np.divmod(np.repeat(np.arange(counts.size), counts.ravel()), n_classes)
        return theta[subject, y] + levels[subject, None] * field(len(y)), y, subject

    X, y, subject = draw(n_trials)
    return SimpleNamespace(X=X, y=y, subject=subject, labels=labels, theta=theta, draw=draw)
