"""Finds the data files that a path names, and tells the train, validation and test parts apart."""

import collections
import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from yarn_bootstrap import storage
from yarn_bootstrap.data.files import DataFile, snapshots_of
from yarn_bootstrap.data.tables import folders, warehouse
from yarn_bootstrap.data.tables.glob import Glob, below, partition_of
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.data.tables.snapshots import Versions
from yarn_bootstrap.errors import DataError, UsageError
from yarn_bootstrap.storage.uris import split_list

LARGEST_EMPTY_FILE = 64  # what a codec makes of no bytes at all

_PART_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
    **dict.fromkeys(("validation", "valid", "val", "eval", "dev"), "validation"),
}
_PART_COLUMNS = ("split", "subset", "set", "dataset")
_IDX_IMAGES = re.compile(r"(.*)images([-.])idx3-ubyte(\.gz)?")


@dataclass(frozen=True)
class Parts:
    train: list[DataFile]
    test: list[DataFile]
    validation: list[DataFile] = field(default_factory=list)


@dataclass(frozen=True)
class HeldOut:
    """The flags that hold files out of training, beside --eval_data. The conditions are on the training table."""

    validation_data: str | Sequence[str] | None = None
    validation_where: Sequence[str] = ()
    test_where: Sequence[str] = ()


NOTHING = HeldOut()


def find_parts(
    data: str | Sequence[str],
    eval_data: str | Sequence[str] | None = None,
    selection: Selection | None = None,
    held_out: HeldOut = NOTHING,
) -> Parts:
    """List the files of each part, in a fixed order. Raises DataError if there is nothing to train on.

    The conditions of `selection` are for `data` alone. A part that a flag gives replaces the one that names give.
    """
    selection = selection or Selection()
    listed = _find(data, selection)
    unconditional = Selection(require_success=selection.require_success, versions=selection.versions.unasked())
    test = _partitions(data, held_out.test_where, selection, "--test_where")
    validation = _partitions(data, held_out.validation_where, selection, "--validation_where")
    if held_out.validation_data is not None:
        found = find_files(held_out.validation_data, unconditional)
        validation = [file for file, path in found.items() if part_of(path) == "validation"] or list(found)
    paths = {file.uri: path for file, path in listed.items()}
    kept = {file: paths[file.uri] for file in _without(listed, test + validation)}
    if listed and not kept:
        raise DataError("every file of the training data is held out for validation or testing, so none is left")
    named = _divide(kept, has_test=bool(test) or eval_data is not None)
    train = named.train
    if eval_data is not None:
        given = _divide(_find(eval_data, unconditional))
        _refuse_empty(test := given.test or given.train, eval_data)
        train = _without(train, test) or train
    apart = {file.uri: file for file in _without(validation, test)}
    if both := [file for file in validation if file.uri not in apart]:
        raise DataError(f"{_some(both)} is given both for validation and for testing")
    _refuse_empty(train, data)
    measured = (test or named.test, list(apart.values()) or _without(named.validation, test))
    return Parts([file for file in train if file.size], *([] if _all_empty(files) else files for files in measured))


def _partitions(data: str | Sequence[str], where: Sequence[str], like: Selection, flag: str) -> list[DataFile]:
    return list(find_files(data, Selection.parse(where, like.require_success, flag, like.versions))) if where else []


def _without(files: Iterable[DataFile], others: Iterable[DataFile]) -> list[DataFile]:
    """If only some rows of a file are among the others, the rest stay."""
    held = collections.defaultdict(list)
    for other in others:
        held[other.uri].append(other.table.where if other.table else ())
    found = []
    for file in files:
        if not (parts := held.get(file.uri)):
            found.append(file)
        elif file.table and all(parts):
            found.append(replace(file, table=replace(file.table, unless=(*file.table.unless, *parts))))
    return found


def find_files(data: str | Sequence[str], selection: Selection | None = None) -> dict[DataFile, str]:
    """Every data file of every part, with its path below the folder that was named."""
    found = _find(data, selection or Selection())
    _refuse_empty(list(found), data)
    return found


def part_of(path: str) -> str | None:
    """Whether a relative path's names say "train", "test" or "validation". The outermost name decides."""
    for name in path.lower().split("/"):
        column, is_partition, value = name.partition("=")
        if is_partition and column not in _PART_COLUMNS:
            continue  # group=test is a value like any other
        words = re.findall(r"t10k|[a-z]+", value or name)
        named = {_PART_WORDS[word] for word in words if word in _PART_WORDS}
        if len(named) == 1:
            return named.pop()
    return None


def _divide(found: dict[DataFile, str], has_test: bool = False) -> Parts:
    """A part named for validation is the test part, unless there is another."""
    named: dict[str | None, list[DataFile]] = {"train": [], "test": [], "validation": [], None: []}
    for file, path in found.items():
        named[part_of(path)].append(file)
    held_out = named["test"] or named["validation"]
    if not held_out or not (named["train"] or named[None]):
        return Parts(list(found), [])
    if not named["train"]:
        logging.warning("%s is taken for test data by its name, and is not trained on", _some(held_out))
    elif named[None]:
        logging.warning("%s is left out: its name says neither train nor test", _some(named[None]))
    if has_test or named["test"]:
        return Parts(named["train"] or named[None], named["test"], named["validation"])
    return Parts(named["train"] or named[None], held_out)


def _some(files: Sequence[DataFile]) -> str:
    return files[0].uri + (f" (with {len(files) - 1:,} more)" if len(files) > 1 else "")


def _find(data: str | Sequence[str], selection: Selection) -> dict[DataFile, str]:
    paths = split_list(data)
    if (
        isinstance(data, str)
        and len(paths) > 1
        and "://" not in paths[-1]
        and not data.startswith("hive:")
        and storage.stat(data)
    ):
        paths = [data]
    found: dict[str, tuple[DataFile, str]] = {}
    passed_over: list[str] = []
    for path in paths:
        if (of_table := warehouse.files(path.rstrip("/") or path, selection)) is not None:
            own = [path.rstrip("/").rpartition("/")[2]] * (len(paths) > 1)
            for file in of_table:
                constants = file.table.constants if file.table else ()
                found.setdefault(file.uri, (file, "/".join([*own, *(f"{name}={value}" for name, value in constants)])))
            continue
        glob = Glob(path.rstrip("/") or path, selection)
        base, passed_over = glob.base, passed_over + glob.passed_over
        for entry in (entries := folders.data_entries(glob)):
            inner = below(base, entry.uri)
            partition = partition_of(base, inner.rpartition("/")[0])
            selection.check_columns(partition, entry.uri)
            # In a list of folders, their own names may be what tells train from test.
            shown = f"{storage.name(base)}/{inner}" if len(paths) > 1 and base == path.rstrip("/") else inner
            found.setdefault(entry.uri, (DataFile(entry.uri, entry.size, partition, mtime=entry.mtime), shown))
        if selection.require_success:
            glob.require_success([entry.uri for entry in entries])
    if passed_over and not found:
        names = sorted(set(map(storage.name, passed_over)))
        others = names[0] if len(names) == 1 else f"{len(names):,} partitions, from {names[0]} to {names[-1]}"
        raise DataError(
            f"{selection.flag} {selection.where!r} matches no data in {', '.join(paths)}. It rules out {others}."
        )
    _refuse_unused_version([file for file, _ in found.values()], selection.versions)
    return _pair_idx(dict(found[uri] for uri in sorted(found)))


def _refuse_unused_version(files: list[DataFile], versions: Versions) -> None:
    tables = {snapshot.table for snapshot in snapshots_of(files)}
    plain = next((file for file in files if not file.table or file.table.snapshot.version is None), None)
    if versions.asked is not None and plain:
        flag = "--data_as_of" if versions.as_of else "--data_version"
        raise UsageError(f"{flag} has no effect on {plain.uri}, which is in no Delta or Iceberg table")
    if versions.number is not None and len(tables) > 1:
        raise UsageError("--data_version is a version of one table, and the data has several. Use --data_as_of.")


def _pair_idx(found: dict[DataFile, str]) -> dict[DataFile, str]:
    """Join IDX images to their labels. A .gz beside its unpacked copy is left out."""
    listed = {file.uri for file in found}
    paired, left_out = {}, set()
    for file, path in found.items():
        if match := file.uri.endswith(("ubyte", "ubyte.gz")) and _IDX_IMAGES.fullmatch(file.uri):
            names = [f"{match[1]}labels{match[2]}idx1-ubyte{suffix}" for suffix in ("", ".gz")]
            left_out.update(names)
            if match[3] and file.uri.removesuffix(".gz") in listed:
                continue
            labels = next(filter(None, map(storage.stat, names)), None)
            file = replace(file, labels=DataFile(labels.uri, labels.size, mtime=labels.mtime) if labels else None)
        paired[file] = path
    return {file: path for file, path in paired.items() if file.uri not in left_out}


def _all_empty(files: list[DataFile]) -> bool:
    if any(file.size > LARGEST_EMPTY_FILE for file in files):
        return False
    from yarn_bootstrap.data.formats.table import is_empty

    return all(map(is_empty, files))


def _refuse_empty(files: list[DataFile], data: str | Sequence[str]) -> None:
    if _all_empty(files):
        why = f"{_some(files)} is empty" if files else "it is empty, but for markers and hidden files"
        raise DataError(f"there are no records in {data if isinstance(data, str) else ', '.join(data)}: {why}")
