"""Whether a group has more support than a null gives it.

The stationary null rests on two kinds of surrogate. Phase surrogates keep a scan's second-order
structure exactly but lose its heavy tails. Autoregressive surrogates keep the tails but fit the
rest only roughly, and over many scans any misfit would be "significant". So the null is that of
the phase surrogates, moved and widened by what heavy tails add: the difference between each
autoregressive surrogate and its own phase surrogate, in which the misfit cancels.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bayes_fmri._runtime.arrays import Array, Seed
from bayes_fmri._runtime.kernels import map_threads
from bayes_fmri._runtime.memory import require_memory
from bayes_fmri.data.arguments import check_choice, check_count
from bayes_fmri.inference.clusters import corrected_p
from bayes_fmri.mining.counting import SupportCounter, SupportRule
from bayes_fmri.mining.pairs import NO_MEMBER, GroupPairs, pair_columns
from bayes_fmri.mining.search import Found, Query, find_groups
from bayes_fmri.mining.surrogates import Autoregression, Spectrum

NULLS = ("stationary", "gaussian", "shuffled_windows")
# The variance of the root of a Poisson count. It keeps rare groups from looking extreme.
_COUNTING_NOISE = 0.25


@dataclass(frozen=True)
class Null:
    """A named test, with a seed for each of its draws."""

    name: str
    seeds: Array
    rule: SupportRule
    progress: bool

    @classmethod
    def named(
        cls, null: str | bool, draws: int, random_state: Seed, rule: SupportRule, progress: bool
    ) -> "Null":
        """Check the arguments of a test."""
        name = NULLS[0] if isinstance(null, bool | np.bool_) else str(null)
        check_choice("null", name, NULLS)
        check_count("n_surrogates", draws, 2)
        if name == "shuffled_windows" and (rule.measure == "time" or np.size(rule.threshold) > 1):
            raise ValueError("null='shuffled_windows' needs one threshold and measure='windows'.")
        return cls(
            name, np.random.default_rng(random_state).integers(2**63, size=draws), rule, progress
        )

    def columns(self, counter: SupportCounter, query: Query, found: Found) -> dict[str, Array]:
        """``expected`` and ``p_<name>`` for the groups found."""
        if not len(found.units):
            expected = p_values = np.empty(0)
        elif self.name == "shuffled_windows":
            expected, p_values = self._shuffle_windows(counter, found)
        else:
            expected, p_values = _SurrogateTest(self, counter).run(query, found)
        return {"expected": counter.as_support(expected), f"p_{self.name}": p_values}

    def _shuffle_windows(self, counter: SupportCounter, found: Found) -> tuple[Array, Array]:
        """Shuffled apart, each further pair keeps a hypergeometric number of the windows."""
        n_regions, total = counter.windowed.n_regions, int(counter.totals().sum())
        pairs, bounds = GroupPairs.of(found.members, n_regions)
        distinct, places = np.unique(pairs, return_inverse=True)
        supports = counter.group_units(np.column_stack(pair_columns(distinct, n_regions)))
        supports, counts = supports.sum(axis=0)[places], np.diff(bounds)
        reached = np.ones(len(counts))
        for rng in map(np.random.default_rng, self.seeds):
            shared = supports[bounds[:-1]]
            for place in range(1, counts.max()):
                live = np.flatnonzero((counts > place) & (shared >= found.units))
                drawn = supports[bounds[live] + place]
                shared[live] = rng.hypergeometric(shared[live], total - shared[live], drawn)
            reached += shared >= found.units
        expected = total * np.multiply.reduceat(supports / total, bounds[:-1])
        return expected, reached / (len(self.seeds) + 1)


class _SurrogateTest:
    """Repeats the whole search on every surrogate, and compares with its most extreme group."""

    def __init__(self, null: Null, counter: SupportCounter) -> None:
        self.null, self.total = null, counter.totals().sum()
        windowed = counter.windowed.subset(np.flatnonzero(counter.windowed.counts).tolist())
        self.counter, self.scans = replace(counter, windowed=windowed), windowed.scans
        self.spectra = list(map(Spectrum.fit, self.scans, self.scans.censor))
        self.models: list[Autoregression] = []
        if null.name == "stationary":
            lengths = [windows.length for windows in windowed.windows]
            self.models = list(map(Autoregression.fit, self.scans, self.scans.censor, lengths))

    def run(self, query: Query, found: Found) -> tuple[Array, Array]:
        """The expected units and the corrected p-values of the groups ``found``."""
        family, winners = self._search_all(query, found)
        require_memory(
            32 * len(family) * len(self.null.seeds),
            f"Testing {len(family):,} groups on {len(self.null.seeds):,} surrogates",
            "Raise min_support, or set top_k or max_size.",
        )
        draws = np.array(
            self._map(lambda seed: self._units(self._phases(seed), family), "Counting")
        )
        n_found = len(found.units)
        expected, roots = draws[:, :n_found].mean(axis=0, dtype=np.float64), np.sqrt(draws)
        observed = np.sqrt(self._units(self.scans.series, family))

        if self.models:
            raw, gaussian = np.stack(self._map(lambda seed: self._tails(seed, family), "Tails"), 1)
            expected = (expected + (raw - gaussian)[:, :n_found].mean(axis=0)).clip(0)
            gains, centre = np.sqrt(raw) - np.sqrt(gaussian), roots.mean(axis=0)
            # A gain holds the noise of a heavy-tailed draw and that of a Gaussian one.
            narrow = roots.var(axis=0, ddof=1) + _COUNTING_NOISE
            both = gains.var(axis=0, ddof=1) + 2 * _COUNTING_NOISE
            wide = np.maximum(both - narrow, narrow) + both / len(gains)
            observed = centre + (observed - gains.mean(axis=0) - centre) * np.sqrt(narrow / wide)

        # The data are scored as one more draw, which keeps them exchangeable with the rest.
        scores = np.vstack([observed, roots])
        scores = (scores - scores.mean(axis=0)) / np.sqrt(scores.var(axis=0) + _COUNTING_NOISE)
        maxima = [
            row[won].max(initial=-np.inf) for row, won in zip(scores[1:], winners, strict=True)
        ]
        return expected, corrected_p(scores[0, :n_found], np.array(maxima))

    def _search_all(self, query: Query, found: Found) -> tuple[Array, list[Array]]:
        """The groups of all searches, the data's first; and each surrogate's among them."""
        numbers: dict[bytes, int] = {}

        def enrol(members: Array) -> Array:
            # Shifted by one, padding is zero bytes, which NumPy drops from the end of a string.
            rows = np.ascontiguousarray(members, dtype=np.int32) - NO_MEMBER
            keys = rows.view(f"S{4 * rows.shape[1]}").ravel().tolist()
            return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.int32)

        def search(seed: int) -> Array:
            members = find_groups(self._counter(self._phases(seed)), query).members
            with lock:
                return enrol(members)

        lock = threading.Lock()
        enrol(found.members)
        winners = self._map(search, "Mining surrogates")
        width = -(-max(map(len, numbers)) // 4)
        family = np.array(list(numbers), dtype=f"S{4 * width}").view(np.int32).reshape(-1, width)
        return family + NO_MEMBER, winners

    def _map(self, function: Callable[[int], Array], description: str) -> list[Array]:
        label = description if self.null.progress else None
        return map_threads(function, self.null.seeds.tolist(), self.null.rule.n_jobs, label)

    def _counter(self, series: Sequence[Array]) -> SupportCounter:
        return replace(self.counter, windowed=self.counter.windowed.with_series(series))

    def _units(self, series: Sequence[Array], family: Array) -> Array:
        """Support, scaled to the data's windows in case the global filter keeps other ones."""
        counter = self._counter(series)
        units = sum(map(counter.group_words(family).units, range(len(series))))
        return np.asarray(units * (self.total / max(counter.totals().sum(), 1)), dtype=np.float32)

    def _phases(self, seed: int) -> list[Array]:
        rng = np.random.default_rng(seed)
        return [spectrum.draw(rng) for spectrum in self.spectra]

    def _tails(self, seed: int, family: Array) -> Array:
        """Support in an autoregressive surrogate, and in its phase surrogate."""
        rng = np.random.default_rng([seed, 1])
        raw = [model.reshuffle(rng) for model in self.models]
        spectra = map(Spectrum.fit, raw, self.scans.censor)
        gaussian = [spectrum.draw(rng) for spectrum in spectra]
        return np.stack([self._units(raw, family), self._units(gaussian, family)])
