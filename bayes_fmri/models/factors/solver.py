"""Fitting one problem: race the starts, then alternate coordinate ascent with moves."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from bayes_fmri._runtime.kernels import thread_count
from bayes_fmri.models.factors import moves
from bayes_fmri.models.factors.ascent import State, ascend
from bayes_fmri.models.factors.link import Link
from bayes_fmri.models.factors.problem import Block, Problem
from bayes_fmri.models.factors.starts import starting_states

# Steps that each start gets before the race is decided, and that a move gets to pay off.
_RACE_STEPS = 4
_TRIAL_STEPS = 3
# Steps between tries of the moves, while the ascent is still rising.
_STRETCH = 8
# Smaller blocks spend their time in Python, where threads only get in each other's way.
_THREADED_SIZE = 300_000


@dataclass
class Settings:
    """The estimator's parameters that the solver reads."""

    max_factors: int
    max_iter: int
    tol: float
    n_jobs: int | None


@contextmanager
def threads_for(blocks: list[Block], settings: Settings) -> Iterator[int]:
    """Yield the threads to spread ``blocks`` over. BLAS gets them instead if there is one."""
    threads = thread_count(settings.n_jobs)
    if sum(block.data.size for block in blocks) < _THREADED_SIZE * len(blocks):
        threads = 1
    with _libraries().limit(limits=1 if len(blocks) > 1 else threads, user_api="blas"):
        yield threads


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


class Ascent:
    """A state of one problem, and the objective after each step that led to it."""

    def __init__(self, problem: Problem, state: State, settings: Settings) -> None:
        self.problem, self.settings = problem, settings
        size = problem.n_units + sum(block.data.shape[1] for block in problem.blocks)
        self.least_gain = settings.tol * size
        self.restart(state)

    def restart(self, state: State) -> None:
        """Begin the history again from ``state``, as when its priors have been replaced."""
        self.state = ascend(self.problem, state, self.settings.n_jobs, rounds=8)
        self.history = [self.state.objective]
        self.converged = False

    def climb(self, steps: int) -> None:
        """Take up to ``steps`` steps, fewer once they gain next to nothing."""
        for _ in range(min(steps, self.settings.max_iter - len(self.history))):
            before = self.state.objective
            self._accept(ascend(self.problem, self.state, self.settings.n_jobs, rounds=2))
            self.converged = self.state.objective - before < self.least_gain
            if self.converged:
                break

    def finish(self) -> None:
        """Climb until neither a step nor a move helps."""
        kinds = [moves.drop_unsupported, moves.shear, moves.switch, moves.drop_one]
        trying = kinds
        while len(self.history) < self.settings.max_iter:
            settled = self.converged
            tried = kinds if settled else trying
            trying = [k for k in tried if any(map(self.attempt, k(self.problem, self.state)))]
            if settled and not trying:
                return
            self.climb(2 if trying else _STRETCH)
        self.converged = False

    def attempt(self, state: State) -> bool:
        """Take a few steps from a proposal, and keep it if it overtakes the current state."""
        for remaining in range(_TRIAL_STEPS - 1, -1, -1):
            before = state.objective
            state = ascend(self.problem, state, self.settings.n_jobs, rounds=4)
            gain = state.objective - self.state.objective
            if gain > 0:
                smaller = state.switches.size < self.state.switches.size
                self._accept(state)
                return smaller or gain > 2 * self.least_gain
            if remaining < _TRIAL_STEPS - 1 and remaining * (state.objective - before) < -gain:
                break
        return False

    def _accept(self, state: State) -> None:
        self.state = state
        self.history.append(state.objective)


def solve(problem: Problem, settings: Settings, link: Link | None = None) -> Ascent:
    """Fit ``problem``. Pass the ``link`` of an earlier fit if some of its factors are given."""
    runs = []
    for state in starting_states(problem, settings.max_factors, link, settings.n_jobs):
        run = Ascent(problem, state, settings)
        run.climb(_RACE_STEPS - 2)
        for move in (moves.drop_unsupported, moves.shear):
            any(map(run.attempt, move(problem, run.state)))
        run.climb(1)
        runs.append(run)
    best = runs[int(np.argmax([run.state.objective for run in runs]))]
    runs.clear()
    best.finish()
    return best
