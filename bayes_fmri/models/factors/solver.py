"""Fitting one problem: race the starts, then alternate coordinate ascent with moves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from bayes_fmri._runtime.kernels import thread_count
from bayes_fmri.models.factors import births, moves
from bayes_fmri.models.factors.ascent import State, ascend
from bayes_fmri.models.factors.link import TargetLink
from bayes_fmri.models.factors.pooling import TargetPrior, adopt_prior, own_prior_cost
from bayes_fmri.models.factors.problem import Block, FactorProblem
from bayes_fmri.models.factors.starts import starting_states

# Steps that a move gets to pay off.
_TRIAL_STEPS = 3
# Steps between tries of the moves, while the ascent is still rising.
_STRETCH = 8
_MOST_BIRTHS = 4
# Late steps mostly turn the K free factors, which has about K^2 parameters. In the tolerance each
# counts as this many values: by default, a step must move them by a fifth of a standard error.
# No more are counted than there are rows.
_VALUES_PER_ANGLE = 1000
# Small data count as this many rows and voxels: by default, a step must gain a nat in all and a
# five-hundredth of one for each row.
_LEAST_ROWS, _LEAST_VOXELS = 500, 100
# Smaller blocks spend their time in Python, where threads only get in each other's way.
_THREADED_SIZE = 300_000


Move: TypeAlias = Callable[[FactorProblem, State], Iterator[State]]


@dataclass
class AscentSettings:
    """The estimator's parameters that the solver reads."""

    max_factors: int
    max_iter: int
    tol: float
    n_jobs: int | None


def threads_for(blocks: list[Block], settings: AscentSettings) -> int:
    """Return the number of threads to spread ``blocks`` over."""
    threads = thread_count(settings.n_jobs)
    return threads if sum(block.data.size for block in blocks) > _THREADED_SIZE * len(blocks) else 1


class Ascent:
    """A state of one problem, and the objective after each step that led to it."""

    def __init__(self, problem: FactorProblem, state: State, settings: AscentSettings) -> None:
        self.problem, self.settings = problem, settings
        self.state = ascend(problem, state, settings.n_jobs, rounds=8)
        self.history = [self.state.objective]
        self.converged = False
        self._tried: dict[Move, float] = {}  # The objective when each move last failed to help.

    @property
    def n_free(self) -> int:
        """The number of free factors."""
        return int(self.state.switches.shape[1] - self.problem.n_given)

    @property
    def least_gain(self) -> float:
        """What a step must gain for the ascent to go on."""
        size = max(self.problem.size, max(self.problem.n_units, _LEAST_ROWS) * _LEAST_VOXELS)
        return max(self.settings.tol * size, self.least_change)

    @property
    def least_change(self) -> float:
        """What a change of the factors or their switches must promise, however large the data."""
        return self.settings.tol * _VALUES_PER_ANGLE * min(self.n_free**2, self.problem.n_units)

    def climb(self, steps: int) -> None:
        """Take up to ``steps`` steps, fewer once they gain next to nothing."""
        for _ in range(min(steps, self.settings.max_iter - len(self.history))):
            before = self.state.objective
            self._accept(ascend(self.problem, self.state, self.settings.n_jobs, rounds=2))
            self.converged = self.state.objective - before < self.least_gain
            if self.converged:
                break

    def finish(self, problem: FactorProblem) -> None:
        """Climb until neither a step nor a move helps, and look for a few factors missed so far.

        The last steps are on the rows of ``problem``, and not on stand-ins.
        """
        self._settle()
        if (short := self.problem) is not problem:
            self.problem = problem
            self.state = ascend(problem, self.state, self.settings.n_jobs, rounds=2)
            if not short.keeps_domains_apart:
                self._tried.pop(self._switch, None)
                self._settle()
        for _ in range(_MOST_BIRTHS):
            add = partial(births.add_factor, least=self.least_change, n_jobs=self.settings.n_jobs)
            if self.n_free >= self.settings.max_factors or not self.try_move(add):
                return
            self.converged = False
            self._settle()

    def _switch(self, problem: FactorProblem, state: State) -> Iterator[State]:
        return moves.switch(problem, state, self.least_change)

    def _settle(self) -> None:
        kinds: list[Move] = [moves.drop_unsupported, moves.shear, self._switch, moves.drop_one]
        trying = kinds
        while len(self.history) < self.settings.max_iter:
            settled = self.converged
            tried = kinds if settled else trying
            trying = [move for move in tried if self.try_move(move)]
            if settled and not trying:
                self.converged = True
                return
            self.climb(2 if trying else _STRETCH)
        self.converged = False

    def try_move(self, move: Move) -> bool:
        """Try a move's proposals until one helps; return whether it is worth trying again."""
        before, size = self.state.objective, self.state.switches.size
        is_stale = before - self._tried.get(move, -np.inf) < 3 * self.least_change
        if is_stale or len(self.history) >= self.settings.max_iter:
            return False
        found = next(filter(None, map(self._trial, move(self.problem, self.state))), None)
        if found is not None:
            self._accept(found)
            del found
            self.climb(1)
        enough = self.least_change if self.state.switches.size != size else 3 * self.least_gain
        if self.state.objective - before > enough:
            return True
        self._tried[move] = self.state.objective
        return False

    def _trial(self, state: State) -> State | None:
        """Take a few steps from a proposal, and return it if it overtakes the current state."""
        for remaining in range(_TRIAL_STEPS - 1, -1, -1):
            before = state.objective
            state = ascend(self.problem, state, self.settings.n_jobs, rounds=4)
            lag = self.state.objective - state.objective
            if lag < 0:
                return state
            if remaining < _TRIAL_STEPS - 1 and remaining * (state.objective - before) < lag:
                break
        return None

    def _accept(self, state: State) -> None:
        self.state = state
        self.history.append(state.objective)


def scout(
    problem: FactorProblem, settings: AscentSettings, link: TargetLink | None = None
) -> list[State]:
    """Return the starts after two steps, less the components that were noise.

    The first shows the target's total effect. Pass the ``link`` of an earlier fit if some of its
    factors are given.
    """
    problem = problem.compressed
    starts = starting_states(problem, settings.max_factors, link, settings.n_jobs)
    for s in range(len(starts)):
        for _ in range(2):
            # The fit's memory peaks here, so let go of what the step does not read.
            starts[s].statistics = []
            for loadings in starts[s].loadings:
                loadings.inclusion = np.empty(0)
            starts[s] = ascend(problem, starts[s], settings.n_jobs, rounds=8)
        starts[s] = next(moves.drop_unsupported(problem, starts[s]), starts[s])
    return starts


def solve(
    problem: FactorProblem,
    starts: list[State],
    common: TargetPrior | None,
    settings: AscentSettings,
) -> Ascent:
    """Race the ``starts`` of ``scout``, using them up, and finish the winner.

    The first takes the ``common`` prior. The second has to make up for going without it, unless
    the first also hands most of the target's effect to the free factors.
    """
    if common is not None:
        starts[0] = adopt_prior(starts[0], common)
    total_effect = _direct_evidence(problem, starts[0])
    runs = [Ascent(problem.compressed, starts.pop(0), settings) for _ in range(len(starts))]
    lead = sum(own_prior_cost(block.data.shape[1]) for block in problem.blocks)
    if max(2 * _direct_evidence(problem, runs[0].state), lead) < total_effect:
        lead = 0
    best = runs[-1] if runs[-1].state.objective > runs[0].state.objective + lead else runs[0]
    del runs
    best.finish(problem)
    return best


def _direct_evidence(problem: FactorProblem, state: State) -> float:
    return float(sum(each.evidence[: problem.n_targets].sum() for each in state.loadings))
