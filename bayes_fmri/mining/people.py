"""Which columns of the scans' metadata say who was scanned, and where."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

PEOPLE = ("subject", "participant_id", "subject_id", "sub_id")
SITES = ("study", "site", "site_id")


def named_like(columns: Iterable[Any], usual: Sequence[str]) -> list[str]:
    """The ``columns`` that have one of the ``usual`` names in any letter case, in that order."""
    return [column for name in usual for column in columns if str(column).casefold() == name]


def repeated_across(table: pd.DataFrame, person: str, sites: list[str]) -> bool:
    """Whether a person's label occurs at more than one site, as where each has a ``sub-01``."""
    return bool(table[[person, *sites]].drop_duplicates()[person].duplicated().any())
