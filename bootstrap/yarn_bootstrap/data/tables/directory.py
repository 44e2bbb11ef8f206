"""Finds the data files that a path names, and tells the train, validation and test parts apart."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.data.files import DataFile, sizes_of
from yarn_bootstrap.data.tables.glob import Glob, below, is_hidden, partition_of
from yarn_bootstrap.data.tables.partitions import EVERYTHING, BadCondition, Selection
from yarn_bootstrap.errors import DataError
from yarn_bootstrap.storage.uris import split_list

LARGEST_EMPTY_FILE = 64  # what a codec makes of no bytes at all

_NOT_DATA = re.compile(
    r"(readme|license|licence|notice)(\.(txt|rst))?|.*\.(md|crc)|.*_\$folder\$|(dataset_info|features)\.json", re.I
)
_TABLE_MARKS = {
    "Delta Lake": re.compile(r"(^|/)_delta_log(/|$)"),
    "Hudi": re.compile(r"(^|/)\.hoodie(/|$|_partition_metadata)"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$"),
    "Hive ACID": re.compile(
        r"(^|/)((base_\d{7,}|(delete_)?delta_\d{7,}_\d{7,})(_v?\d+)*/|_orc_acid_version$|_metadata_acid$)"
    ),
}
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
    selection: Selection = EVERYTHING,
    held_out: HeldOut = NOTHING,
) -> Parts:
    """List the files of each part, in a fixed order. Raises DataError if there is nothing to train on.

    The conditions of `selection` are for `data` alone. A part that a flag gives replaces the one that names give.
    """
    unconditional = Selection(require_success=selection.require_success)
    test = _partitions(data, held_out.test_where, selection, "--test_where")
    validation = _partitions(data, held_out.validation_where, selection, "--validation_where")
    if held_out.validation_data is not None:
        found = find_files(held_out.validation_data, unconditional)
        validation = [file for file, path in found.items() if part_of(path) == "validation"] or list(found)
    listed = _find(data, selection)
    kept = {file: listed[file] for file in _without(listed, test + validation)}
    if listed and not kept:
        raise DataError("every file of the training data is held out for validation or testing, so none is left")
    named = _divide(kept, has_test=bool(test) or eval_data is not None)
    train = named.train
    if eval_data is not None:
        given = _divide(_find(eval_data, unconditional))
        _refuse_empty(test := given.test or given.train, eval_data)
        train = _without(train, test) or train
    if both := _without(validation, _without(validation, test)):
        raise DataError(f"{_some(both)} is given both for validation and for testing")
    _refuse_empty(train, data)
    measured = (test or named.test, validation or _without(named.validation, test))
    return Parts([file for file in train if file.size], *([] if _all_empty(files) else files for files in measured))


def _partitions(data: str | Sequence[str], where: Sequence[str], like: Selection, flag: str) -> list[DataFile]:
    return list(find_files(data, Selection.parse(where, like.require_success, flag))) if where else []


def _without(files: Iterable[DataFile], others: Iterable[DataFile]) -> list[DataFile]:
    uris = {file.uri for file in others}
    return [file for file in files if file.uri not in uris]


def find_files(data: str | Sequence[str], selection: Selection = EVERYTHING) -> dict[DataFile, str]:
    """Every data file of every part, with its path below the folder that was named."""
    found = _find(data, selection)
    _refuse_empty(list(found), data)
    return found


def check_data(
    data: str | None,
    eval_data: str | None,
    where: Sequence[str],
    require_success: bool,
    held_out: Mapping[str, Any] = {},
) -> dict[str, int]:
    """The sizes of a job's input files. Raises DataError if the data is missing, unfinished or empty."""
    if not data:
        return {}
    try:
        parts = find_parts(data, eval_data, Selection.parse(where, require_success))
    except BadCondition:  # the job may have a --where of its own. If it has not, it says the same
        parts = find_parts(data, eval_data)
    if any(held_out.values()):
        try:
            parts = find_parts(data, eval_data, Selection.parse(where, require_success), HeldOut(**held_out))
        except (BadCondition, DataError) as error:  # these too may be the job's own flags, so its tasks decide
            logging.warning("%s", error)
    return sizes_of([*parts.train, *parts.test, *parts.validation])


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
    if isinstance(data, str) and len(paths) > 1 and "://" not in paths[-1] and storage.stat(data):
        paths = [data]
    found: dict[str, tuple[DataFile, str]] = {}
    passed_over: list[str] = []
    for path in paths:
        glob = Glob(path.rstrip("/") or path, selection)
        base, passed_over = glob.base, passed_over + glob.passed_over
        for folder in {storage.parent(match.uri) for match in glob.matches if match.uri != base} - {base}:
            _refuse_tables(folder, [])
        _refuse_tables(base, glob.entries)
        entries = list(_data_entries(base, glob.entries))
        for entry in entries:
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
    return _pair_idx(dict(found[uri] for uri in sorted(found)))


def _refuse_tables(base: str, entries: list[storage.Entry]) -> None:
    """Refuse a table whose log says which files count, also when only a partition or a file of it is named."""
    root = base
    while "=" in storage.name(root):
        root = storage.parent(root)
    paths = [f"{storage.name(base)}/{below(base, entry.uri)}" for entry in entries]
    paths += [mark for mark in ("_delta_log", ".hoodie") if storage.stat(storage.join(root, mark))]
    if storage.name(root) == "data":
        metadata = storage.stat(storage.join(storage.parent(root), "metadata"))
        if metadata and metadata.is_dir:
            paths += [f"metadata/{storage.name(entry.uri)}" for entry in storage.listdir(metadata.uri)]
    for kind, mark in _TABLE_MARKS.items():
        if any(map(mark.search, paths)):
            raise DataError(
                f"cannot read {base}: it holds files of a table in {kind} format, which include deleted and "
                "superseded rows.\n  Export the table to plain Parquet first, with Spark or Hive."
            )


def _data_entries(base: str, entries: list[storage.Entry]) -> Iterator[storage.Entry]:
    tfds = {entry.uri.rpartition("/")[0] for entry in entries if entry.uri.endswith("/dataset_info.json")}
    for entry in entries:
        names = below(base, entry.uri).split("/")
        if entry.is_dir or is_hidden(below(base, entry.uri)):
            continue
        if names[-1].endswith("._COPYING_"):
            logging.warning("%s is left out: it is still being copied, or its copy broke off", entry.uri)
        elif names[-1].endswith((".json", ".txt")) and entry.uri.rpartition("/")[0] in tfds:
            continue
        elif not _NOT_DATA.fullmatch(names[-1]):
            yield entry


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
