"""The one vocabulary: what a label's name says it is, and which ids are the same."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, Literal, TypeAlias

Role: TypeAlias = Literal[
    "study", "site", "scanner", "subject", "session", "task", "run", "block", "trial", "onset",
    "stimulus", "condition", "trait",
]  # fmt: skip

_AMOUNTS = (
    "age", "iq", "fiq", "viq", "piq", "education", "bmi", "tr", "duration", "rt", "responsetime",
    ".*rating", "severity", "symptom", ".*score", ".*total",
)  # fmt: skip
_GATHERINGS = (
    ".*family", "families", "fam", "kin(ship)?", "pedigree", "household", "sib(ling|ship)?", "twin",
    ".*pair", "couple", "dyad", "mother", "father", "litter", "cage", "school", "class(room)?",
    "team", "cluster", "clinic", "ward", "room", "wave", ".*day", ".*date",
)  # fmt: skip

#: Outermost first. A name is also known in any letter case, in the plural, and with a suffix
#: such as ``_id``.
USUAL_NAMES: dict[Role, tuple[str, ...]] = {
    "study": ("study", "studies", "dataset", "cohort", "experiment", "project"),
    "site": ("site", "centre", "center", "lab", "institution", "hospital"),
    # A place like a site, except that people are not numbered afresh at each.
    "scanner": ("scanner", "batch"),
    # A bare "patient" is as often a diagnosis as a name.
    "subject": (
        "subject", "participant", "sub", "subj", "person", "people", "individual", "volunteer",
        "animal", "patientid", "srcsubject", "pid", "ptid", "eid",
    ),
    "session": ("session", "ses", "sess", "visit"),
    "task": ("task",),
    "run": ("run", "chunk", "half"),
    "block": ("block",),
    "trial": ("trial",),
    "onset": ("onset", "volume"),
    "stimulus": ("stimulus", "stimuli", "stim", "stimfile", "item", "exemplar"),
    "condition": ("condition", "trialtype"),
    # Values that repeat without making the rows share anything.
    "trait": (
        *_AMOUNTS, "sex", "gender", "handedness", "diagnosis", "dx", "dxgroup", "race", "ethnicity",
        "medication", "medicated", "meds", "smoker", "smoking", "comorbidity", ".*status", "file",
    ),
}  # fmt: skip

#: The roles that gather people, and those of labels that a person has several of.
PLACES: tuple[Role, ...] = ("study", "site", "scanner")
OCCASIONS: tuple[Role, ...] = ("session", "task", "run", "block", "trial", "onset")

_SUFFIX = "(id|name|label|number|num|no|nr|code|key|index|idx)?s?"
_ID_PREFIXES = ("sub", "subj", "subject", "participant", "ses", "session", "run")


@lru_cache(maxsize=4096)
def role_of(name: Any) -> Role | None:
    """What a column called ``name`` holds: ``"SITE_ID"`` gives ``"site"``, and ``"day"`` None."""
    return next((role for role, names in USUAL_NAMES.items() if _is_among(name, names)), None)


def is_amount(name: Any) -> bool:
    """Whether whole numbers called ``name`` measure something, as ages do, and are no codes."""
    return _is_among(name, _AMOUNTS)


def is_gathering(name: Any) -> bool:
    """Whether ``name`` says that those who share a value belong together, as any id does."""
    return _is_among(name, _GATHERINGS) or bool(re.search(r"[\W_](?i:id)$|[a-z]I[dD]$", str(name)))


def _is_among(name: Any, names: tuple[str, ...]) -> bool:
    letters = re.sub(r"[\W_]+", "", str(name).casefold())
    return bool(re.fullmatch(f"({'|'.join(names)}){_SUFFIX}", letters))


def named(names: Iterable[Any], *roles: Role) -> list[Any]:
    """The ``names`` that have one of the ``roles``, in that order, a role's own name first."""
    names = list(names)
    return [
        name
        for role in roles
        for name in sorted(names, key=lambda name: name != role)
        if role_of(name) == role
    ]


def text_key(label: Any) -> str:
    """A label without its letter case, spacing or last full stop; ``1.0`` is ``"1"``."""
    whole = isinstance(label, float) and label.is_integer()
    text = unicodedata.normalize("NFKC", str(int(label) if whole else label))
    return " ".join(text.casefold().split()).rstrip(".")


@lru_cache(maxsize=2**16, typed=True)
def id_key(label: Any) -> str:
    """What the spellings of one id share: ``sub-01``, ``SUB_1``, ``"001"`` and 1 all give "1"."""
    words = re.findall(r"\d+|[^\W\d_]+", text_key(label))
    if len(words) > 1 and words[0] in _ID_PREFIXES:
        del words[0]
    return "-".join(word.lstrip("0") or "0" for word in words) or text_key(label)
