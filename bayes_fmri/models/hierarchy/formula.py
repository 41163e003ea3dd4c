"""Formulas in lme4's notation: their terms, and the columns that the terms make of the labels.

formulae parses the text and evaluates transforms. Factors get an indicator for every level here,
because batches that saw different levels must merge; ``CovariateBasis`` drops the references.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.labels import encode

# The variables, or transforms of them, whose product a term is.
Product: TypeAlias = tuple[str, ...]
# A column is (name, level). The level is None for a number, text for a factor, and an integer for
# one column of a polynomial or spline. An interaction has a tuple of each.
CovariateKey: TypeAlias = tuple[Any, Any]

_MOST_LEVELS = 100
_ELEMENTWISE = ("abs", "exp", "log", "log10", "log1p", "log2", "sqrt")
_LEARNT = ("bs", "center", "poly", "scale")
_TRANSFORMS = ("C", "I", *_LEARNT, *_ELEMENTWISE)


class RandomTerm(NamedTuple):
    """``(1 + rating | subject)``: effects that are correlated within each level of a grouping."""

    columns: tuple[str, ...]
    has_intercept: bool
    slopes: tuple[Product, ...]


@dataclass(frozen=True, eq=False)
class Formula:
    """The right-hand side of a model formula.

    Attributes
    ----------
    text : str
    has_intercept : bool
    fixed : tuple of tuple of str
    random : tuple of RandomTerm
    variables : tuple of str
        The labels that the fixed terms and the slopes use.
    reference : dict of str to ndarray
        The first batch's values of the labels from which ``center``, ``scale``, ``poly`` and ``bs``
        learn, so that later rows are transformed alike.
    """

    text: str
    has_intercept: bool
    fixed: tuple[Product, ...]
    random: tuple[RandomTerm, ...]
    variables: tuple[str, ...]
    reference: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read ``text``. Whatever precedes a ``~`` is ignored: the response is the data."""
        if not isinstance(text, str):
            raise ValueError(f"formula must be a string such as 'age + group', got {text!r}.")
        text = text.rpartition("~")[2].strip()
        model, bars = _resolve(text)
        random = []
        for terms in bars:
            for columns in dict.fromkeys(_names(term.factor) for term in terms):
                own = [_names(term.expr) for term in terms if _names(term.factor) == columns]
                random.append(RandomTerm(columns, () in own, tuple(filter(None, own))))
        fixed = sorted(dict.fromkeys(_names(term) for term in model.common_terms), key=len)
        parts = _parts(model).values()
        for call in (call for part in parts for call in _calls(getattr(part, "call", None))):
            if call.callee.removeprefix("np.") not in _TRANSFORMS:
                raise ValueError(
                    f"The formula's {str(call)!r} is not one of the transforms {_TRANSFORMS}. "
                    "Compute it as a column of the table."
                )
        variables = sorted({str(name) for part in parts for name in part.var_names} - {""})
        return cls(text, () in fixed, tuple(filter(None, fixed)), tuple(random), tuple(variables))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Formula)
            and self.has_intercept == other.has_intercept
            and (self.fixed, self.random) == (other.fixed, other.random)
            and all(np.array_equal(v, other.reference[n]) for n, v in self.reference.items())
        )

    def learn(self, labels: Mapping[str, Array]) -> Self:
        """With the ``reference`` taken from ``labels``."""
        parts = _parts(_resolve(self.text)[0]).values()
        learning = [
            part
            for part in parts
            if any(call.callee in _LEARNT for call in _calls(getattr(part, "call", None)))
        ]
        names = {name for part in learning for name in part.var_names if name in labels}
        return replace(self, reference={name: np.array(labels[name]) for name in sorted(names)})

    def columns(self, labels: Mapping[str, Array], n_rows: int) -> tuple[list[CovariateKey], Array]:
        """The columns of every term, and of each variable by itself."""
        coded = {}
        for name, part in _parts(_resolve(self.text)[0]).items():
            for variable in sorted(map(str, part.var_names - {""})):
                if variable not in labels:
                    raise ValueError(
                        f"The formula's term {name!r} needs {variable!r}, which is neither a "
                        f"column of the table nor a level of the index. At hand are {[*labels]}."
                    )
            is_call = hasattr(part, "call")
            coded[name] = code(name, self._transform(part, labels) if is_call else labels[name])
        slopes = [slope for term in self.random for slope in term.slopes]
        keys, columns = [], [np.empty((n_rows, 0))]
        for term in dict.fromkeys([*self.fixed, *slopes, *((name,) for name in coded)]):
            for chosen in product(*(coded[name].items() for name in term)):
                levels, values = zip(*chosen, strict=True)
                keys.append((term, levels) if len(term) > 1 else (term[0], levels[0]))
                columns.append(np.prod(values, axis=0))
        return keys, np.column_stack(columns)

    def _transform(self, part: Any, labels: Mapping[str, Array]) -> Array:
        from formulae.environment import Environment
        from formulae.transforms import TRANSFORMS

        functions = TRANSFORMS | {name: getattr(np, name) for name in _ELEMENTWISE}
        functions |= {"np": np, "C": _as_factor, "True": True, "False": False}
        known = self.reference.keys() >= part.var_names - {""}
        try:
            with np.errstate(all="ignore"):
                for source in (self.reference, labels) if known else (labels,):
                    table = pd.DataFrame({n: source[n] for n in part.var_names - {""}})
                    values = part.call.eval(table.infer_objects(), Environment([functions]))
        except (KeyError, TypeError, ValueError) as problem:
            raise ValueError(f"Cannot compute the formula's {part.name!r}: {problem}") from None
        return np.asarray(values)


def code(name: str, values: Array) -> dict[Any, Array]:
    """A variable's columns by level: numbers as they are, and indicators for anything else."""
    if values.ndim == 2:
        return {index: code(name, column)[None] for index, column in enumerate(values.T)}
    levels, codes = encode(values, f"values of covariate {name!r}")
    if pd.api.types.infer_dtype(levels) not in ("string", "bytes"):
        if np.isinf(numbers := values.astype(float)).any():
            raise ValueError(f"Covariate {name!r} contains infinity.")
        return {None: numbers}
    has_numbers = pd.notna(pd.to_numeric(levels.astype(object), errors="coerce")).any()
    if len(levels) > _MOST_LEVELS or (len(levels) > 5 and has_numbers and name[:2] != "C("):
        raise ValueError(
            f"Covariate {name!r} is text with {len(levels)} values, such as "
            f"{levels[:3].tolist()}. Convert it to numbers, or name it in effects."
        )
    return {level: (codes == index).astype(float) for index, level in enumerate(levels.tolist())}


def parts_of(key: CovariateKey) -> list[CovariateKey]:
    """The columns whose product ``key`` is."""
    return list(zip(*key, strict=True)) if isinstance(key[0], tuple) else [key]


def term_of(key: CovariateKey) -> Product:
    """The term that a column belongs to."""
    return tuple(name for name, _ in parts_of(key))


def is_factor(key: CovariateKey) -> bool:
    """Whether a column is an indicator."""
    return all(isinstance(level, str | bytes) for _, level in parts_of(key))


def column_name(key: CovariateKey) -> str:
    """``"age"``, ``"sex[M]"`` or ``"age:group[patient]"``."""
    return ":".join(name if at is None else f"{name}[{at}]" for name, at in parts_of(key))


def _as_factor(values: Any) -> Array:
    """``C(dose)``: numbers as the names of levels."""
    names = [f"{v:.15g}" if isinstance(v, float) else str(v) for v in values]
    return np.where(pd.isna(values), None, np.array(names, object))  # type: ignore[call-overload,no-any-return]


def _resolve(text: str) -> tuple[Any, list[list[Any]]]:
    """formulae's model, and the terms of each pair of parentheses, which that model forgets."""
    from formulae import model_description
    from formulae.parser import Parser
    from formulae.resolver import Resolver
    from formulae.scanner import Scanner

    if "||" in text:
        raise ValueError(
            f"Cannot read '||' in the formula {text!r}. Write uncorrelated effects apart: "
            "'(1 | subject) + (0 + rating | subject)'."
        )
    try:
        bars = [Resolver(bar).resolve() for bar in _bars(Parser(Scanner(text).scan()).parse())]
        return model_description(text), [getattr(bar, "group_terms", [bar]) for bar in bars]
    except Exception as problem:  # formulae's errors have no common base.
        raise ValueError(
            f"Cannot read the formula {text!r} ({problem}). Write it as in lme4, such as "
            "'group * rating + (1 + rating | subject)', with awkward names in `backticks`."
        ) from None


def _bars(node: Any) -> Iterator[Any]:
    if hasattr(node, "left"):
        is_bar = node.operator.kind == "PIPE"
        yield from [node] if is_bar else [*_bars(node.left), *_bars(node.right)]
    elif hasattr(node, "expression"):
        yield from _bars(node.expression)


def _calls(node: Any) -> Iterator[Any]:
    if hasattr(node, "callee"):
        yield node
    for argument in [*getattr(node, "args", ()), *getattr(node, "kwargs", {}).values()]:
        yield from _calls(argument)


def _names(term: Any) -> Product:
    return tuple(str(part.name) for part in getattr(term, "components", ()))


def _parts(model: Any) -> dict[str, Any]:
    terms = [*model.common_terms, *(term.expr for term in model.group_terms)]
    return {str(part.name): part for term in terms for part in getattr(term, "components", ())}
