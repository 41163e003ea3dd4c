"""Which file each row of a table is about: by its file, person, session or run, before order."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bayes_fmri._runtime.arrays import Array
from bayes_fmri.data.roles import Role, id_key, named, role_of, text_key
from bayes_fmri.io.bids import VERSIONS, entities
from bayes_fmri.io.files import is_path, name_of
from bayes_fmri.io.tables import ROW_NAMES, column_key, find_column

# A volume is picked as in SPM ("betas.nii,1") or AFNI ("betas.nii[0]").
_FILE = re.compile(
    r"(?is)(.*?)(\.(?:\w+\.(?<=series\.|scalar\.)nii|func\.gii|nii|gii|img|hdr|mgz))?(?:\.gz)?"
    r"(?:\.(?:tsv|csv|txt|1D|npy|mat))?(?:, ?(\d+)|\[(\d+)\])?"
)
_FILE_COLUMN = re.compile(r"(?!stim|log|sound|audio|video).*(file|path|fname)(name)?s?")
_LEVELS: tuple[Role, ...] = ("study", "subject", "session", "task", "run")
_NUMBERED = re.compile(r"(?<![a-z0-9])([a-z]+?)[-_]?[a-z]?\d+")


class Link(NamedTuple):
    """A column that says whose each row is, and the same for each file (None if unknown)."""

    level: str
    column: str
    rows: list[Hashable]
    files: list[Hashable]

    @property
    def is_met(self) -> bool:
        """Whether any row is about any of the files."""
        return bool(set(self.rows) & set(self.files) - {None})


def grouped(links: list[Link], n_rows: int, n_files: int) -> Iterator[tuple[list[int], list[int]]]:
    """The files that the ``links`` cannot tell apart, and their rows."""
    rows = positions(zip([0] * n_rows, *[link.rows for link in links], strict=True))
    files = positions(zip([0] * n_files, *[link.files for link in links], strict=True))
    return ((members, rows.get(key, [])) for key, members in files.items())


def going_by(links: list[Link]) -> str:
    """The columns that were obeyed, for the end of a message."""
    return f", going by {' and '.join(repr(link.column) for link in links)}" * bool(links)


def spelling(label: Any) -> str:
    """An id with its leading zeros, by which 7 and 007 can be two people."""
    return " ".join([id_key(label), *re.findall(r"\d+", text_key(label))])


def positions(keys: Iterable[Hashable]) -> dict[Any, list[int]]:
    """Where each of the keys stands."""
    found = defaultdict(list)
    for position, key in enumerate(keys):
        found[key].append(position)
    return dict(found)


def find_links(
    table: pd.DataFrame, sources: list[Any], about: pd.DataFrame, spare: str | None = None
) -> Iterator[Link]:
    """The columns that name the files, other than ``spare``, or levels of ``about``."""
    if link := file_link(table, sources, spare):
        yield link
    columns: dict[str, str] = {level: name for level in _LEVELS for name in named(table, level)[:1]}
    columns |= {key: name for key in ("acq", "ce", "dir") if (name := find_column(table, key))}
    if "subject" not in columns and (name := find_column(table, "id", ROW_NAMES)):
        link = level_link("subject", table[name], sources, about)
        # These could as well number the trials.
        if set(link.rows) == set(link.files) or "sub" in str(table[name].tolist()[:1]):
            yield link
    for level, name in columns.items():
        yield level_link(level, table[name], sources, about)


def level_link(
    level: str, column: pd.Series, sources: list[Any], about: pd.DataFrame, is_roster: bool = False
) -> Link:
    """Compare ids with the files' own. A roster, such as participants.tsv, lists each id once."""
    cells = [c.removesuffix(".0") if isinstance(c, str) else c for c in column.tolist()]
    own = about[level].tolist() if level in about else [entities(s).get(level) for s in sources]
    # 007 and 7 are one id, unless the files or a roster have both.
    sides = [{spelling(one): id_key(one) for one in side} for side in (own, cells * is_roster)]
    clashing = {key for side in sides for key, n in Counter(side.values()).items() if n > 1}

    def key(label: Any) -> str | None:
        if pd.isna(label):
            return None
        return spelling(label) if id_key(label) in clashing else id_key(label)

    rows = list(map(key, cells))
    known = set(rows) - {None}
    files = [
        key(label) or _in_path(source, level, known, key, is_roster)
        for label, source in zip(own, sources, strict=True)
    ]
    return Link(level, str(column.name), list(rows), list(files))


def _in_path(
    source: Any, level: str, ids: Collection[Any], key: Callable[[str], Any], any_number: bool
) -> Any:
    """The one id that stands as whole words in a file's name or, failing that, in a folder's."""

    def own_level(match: re.Match[str]) -> str:
        is_other = role_of(match[1]) in {"session", "run", "trial"} - {level}
        return "" if is_other or match[1] in VERSIONS else match[0]

    for name in [source.name.split(".")[0], *source.parts[-2:-4:-1]] if is_path(source) else ():
        words = re.split(r"([\W_]+)", _NUMBERED.sub(own_level, name.casefold()))
        found = {}
        for start, stop in combinations(range(0, len(words) + 2, 2), 2):
            text = "".join(words[start : stop - 1])
            # The 2 of beta_2 is nobody's id, unlike that of run2, or a number such as 50142.
            is_count = text.isdigit() and len(words) > 1 and not any_number
            if (text.isdigit() and level != "subject") or (is_count and int(text) < 1000):
                continue
            if level != "subject" and role_of(re.sub(r"[\W_]*\d+$", "", text)) == "subject":
                continue
            short = re.sub(r"^[sp](?=\d+$)", "", text) if level == "subject" else text
            if matches := [one for one in (key(text), key(short)) if one in ids]:
                found[start, stop] = matches[0]
        # "ohsu_12" is a better match than the "12" inside it.
        widest = {
            one
            for span, one in found.items()
            if not any(a <= span[0] and span[1] <= b and (a, b) != span for a, b in found)
        }
        if widest:
            return widest.pop() if len(widest) == 1 else None
    return None


def _parts(path: Any) -> tuple[str, ...]:
    """The folders and the name of a path from any system, without the extension."""
    parts = re.split(r"[\\/]+", _FILE.fullmatch(str(path).strip("'"))[1])  # type: ignore[index]
    return tuple(part for part in parts if part.strip("."))


def file_link(table: pd.DataFrame, sources: list[Any], spare: str | None = None) -> Link | None:
    """The column that names the files, under whatever name. The folder may have moved since."""
    paths = [_parts(source) if is_path(source) else () for source in sources]
    stems, unmet = {path[-1:] for path in paths if path}, []
    columns = {name: bool(_FILE_COLUMN.fullmatch(column_key(name))) for name in table}
    for name, is_named in sorted(columns.items(), key=lambda item: not item[1]):
        cells = [str(cell) for cell in table[name].tolist() if isinstance(cell, str | Path)]
        cells = [cell for cell in dict.fromkeys(cells) if is_named or not cell.isdigit()]
        if not stems or not cells or name == spare:
            continue
        known = {_parts(cell)[-1:] for cell in cells}
        if stems & known and (link := _by_path(table[name], paths)):
            return link
        # A column of files may also name stimuli, as face.png does.
        has_images = _FILE.fullmatch(cells[0])[2]  # type: ignore[index]
        if column_key(name) in ("image", "img", "map", "beta", "scan"):  # As beta_1 for wbeta_1.
            has_images = has_images or any(
                cell in "".join(paths[0][-1:]) for cell in cells if cell[2:]
            )
        if has_images or (is_named and (stems & known or not Path(cells[0]).suffix)):
            unmet.append((name, cells[0], np.argmin([path[-1:] in known for path in paths])))
    for name, example, lacking in unmet:
        raise ValueError(
            f"the column {name!r} names files, such as {example!r}, but not each of these, such "
            f"as {sources[lacking]}. Correct it, or drop the column if the rows are in order."
        )
    return None


def _by_path(column: pd.Series, paths: list[tuple[str, ...]]) -> Link | None:
    names = [() if pd.isna(cell) else _parts(cell) for cell in column]
    for depth in range(max(map(len, names)), 0, -1):
        rows = [name[-depth:] for name in names]
        if len(known := set(rows) - {()}) < len(set(names) - {()}):
            break  # With fewer folders, the rows of two files would look alike.
        files = [next((p[n:] for n in range(len(p)) if p[n:] in known), None) for p in paths]
        if None not in files:
            return Link("file", str(column.name), list(rows), list(files))
        if any(files):
            break
    return None


def match_rows(
    table: pd.DataFrame,
    sources: list[Any],
    about: pd.DataFrame,
    counts: list[int],
    what: str,
    spare: str | None = None,
    may_rename: bool = False,
) -> Array:
    """The row of each map, where the files hold ``counts`` maps; -1 for one that is not wanted.

    A roster, which lists each person once, serves all of a person's maps.
    With ``may_rename``, a table whose people are none of those in the names goes by order.
    """
    links: list[Link] = []
    for link in find_links(table, sources, about, spare):
        is_settled = links and links[0].level == "file" and len(set(links[0].files)) == len(sources)
        is_chance = link.level not in about and 2 * link.files.count(None) >= len(sources)
        if link.level == "subject" and "subject" in about:
            links += [link] * (link.is_met or not (is_settled or may_rename))
        elif link.is_met and not is_chance and (link.level == "subject" or not is_settled):
            links.append(link)
    is_picked, volumes = _volumes(table, links)
    starts, found = np.cumsum([0, *counts]), np.full(sum(counts), -1)
    is_roster = np.isnan(volumes).all() and _lists_people_once(links)
    for members, own in grouped(links, len(table), len(sources)):
        maps = np.concatenate([np.arange(starts[n], starts[n + 1]) for n in members])
        rows = own * len(maps) if is_roster else own
        picked = volumes[rows] - (0 if is_picked else volumes[rows].min(initial=1))
        is_valid = len(set(picked) & set(range(len(maps)))) == len(rows) > 0
        if is_valid and (is_picked or len(rows) == len(maps)):
            maps = maps[picked.astype(int)]
        if len(rows) != len(maps) or (is_picked and len(members) == 1 and not is_valid):
            like = f" like {name_of(sources[members[0]], 'the first')}" * bool(links)
            hint = " Is one repeated or misnamed?" * bool(links)
            raise ValueError(
                f"there are {len(rows)} rows for {len(maps)} {what}{like}{going_by(links)}.{hint}"
            )
        found[maps] = rows
    return found


def _lists_people_once(links: list[Link]) -> bool:
    people = list(zip(*(link.rows for link in links), strict=True))
    is_by_person = {link.level for link in links} - {"study"} == {"subject"}
    return is_by_person and len(set(people)) == len(people)


def _volumes(table: pd.DataFrame, links: list[Link]) -> tuple[bool, Array]:
    """Whether the files' names pick volumes, and the volume of each row, or else NaN."""
    if links and links[0].level == "file":
        picks = table[links[0].column].astype(str).str.strip("'").str.extract(_FILE.pattern + "$")
        volumes = (picks[2].astype(float) - 1).fillna(picks[3].astype(float)).to_numpy()
        if not np.isnan(volumes).all():
            return True, volumes
    column = find_column(table, "volume", "vol", "volume_index", "frame", "sub_brick", "map_index")
    numbers = pd.to_numeric(table[column], errors="coerce") if column else [np.nan] * len(table)
    return False, np.asarray(numbers, float)
