"""Reads all of a data set, and says what it holds and what is wrong with it."""

import collections
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from yarn_bootstrap.data.blocks import Damage, Place, ReadOptions
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.formats.scan import Scanner
from yarn_bootstrap.data.schema import SchemaInference, partition_features, spelled
from yarn_bootstrap.errors import DataError

PROBLEMS_A_FILE = 10


@dataclass
class Report:
    records: dict[DataFile, int] = field(default_factory=collections.Counter)  # the sound ones
    bad_records: int = 0
    features: dict[str, Feature] = field(default_factory=dict)
    missing: dict[str, int] = field(default_factory=dict)  # by feature, the sound records that lack it
    problems: list[tuple[DataFile, Damage]] = field(default_factory=list)  # the first few of each file


def check(files: Sequence[DataFile], options: ReadOptions, progress: Callable[[int], None]) -> Report:
    """`progress` is told how many of the files' bytes have been read."""
    report, inference, scanner, done = Report(), SchemaInference(), Scanner(options, None, files), 0
    partitions, absent = partition_features(files), collections.Counter[str]()
    # The largest file goes first, so that a stray one is blamed for being unlike the rest, and not the reverse.
    largest = max(files, key=lambda file: file.size)
    for file in sorted(files, key=lambda file: file is not largest):
        before, problems = inference.records, list[Damage]()
        try:
            for block in scanner.scan(file, on_read=functools.partial(_tell, progress, done)):
                found = inference.take(file, block)
                report.bad_records += sum(damage.records for damage in found)
                problems += found[: PROBLEMS_A_FILE - len(problems)]
        except (DataError, PermissionError) as error:
            problems.append(Damage(Place(), " ".join(str(error).split())))
        report.records[file] = inference.records - before
        report.problems += [(file, damage) for damage in problems]
        given = {name for name, value in spelled(file.partition, partitions) if value is not None}
        absent.update(dict.fromkeys(partitions.keys() - given, report.records[file]))
        done += file.size
        progress(done)
    folders = set(map(str.lower, partitions))
    stored = {name: feature for name, feature in inference.features().items() if name.lower() not in folders}
    report.features = stored | partitions
    report.missing = {name: inference.missing(name) if name in stored else absent[name] for name in report.features}
    report.problems.sort(key=lambda problem: problem[0].uri)
    return report


def _tell(progress: Callable[[int], None], done: int, position: int) -> None:
    progress(done + position)
