"""Results that show as a table, in a terminal and in a notebook."""

from abc import ABC, abstractmethod
from html import escape

import pandas as pd


class Report(ABC):
    """A result that prints as one table between a heading and a few notes."""

    @abstractmethod
    def _layout(self) -> tuple[str, pd.DataFrame, list[str]]:
        """Return the heading, the table and the notes."""

    def __repr__(self) -> str:
        heading, table, notes = self._layout()
        return "\n".join([heading, table.to_string(float_format=_number, na_rep=""), *notes])

    def _repr_html_(self) -> str:
        heading, table, notes = self._layout()
        body = table.to_html(float_format=_number, na_rep="", border=0)
        footer = "<br>".join(map(escape, notes))
        return f"<div><p><b>{escape(heading)}</b></p>{body}<p>{footer}</p></div>"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3f}"
