"""The flags that the commands which read data share."""

import argparse
import dataclasses

from yarn_bootstrap import storage
from yarn_bootstrap.data.blocks import ReadOptions
from yarn_bootstrap.data.files import DataFile
from yarn_bootstrap.data.tables.directory import find_files
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.storage.uris import split_list


def add_read_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("where the content leaves it open")
    group.add_argument("--raw", action="store_true", help="do not decode TFRecords as Examples")
    group.add_argument("--header", action=argparse.BooleanOptionalAction, help="whether text has a header row")
    for flag, meaning in (("column-names", "names for the columns of text"), ("text-columns", "columns that are text")):
        spellings = [f"--{flag}", f"--{flag.replace('-', '_')}"]
        group.add_argument(
            *spellings, type=lambda text: tuple(text.split(",")), default=(), metavar="A,B", help=meaning
        )
    group.add_argument("--delimiter", type=lambda text: text.replace("\\t", "\t"), help="one character, or \\t")
    group.add_argument("--decimal", metavar="MARK", help="the decimal mark: . or ,")
    group.add_argument("--encoding", help="such as cp1252 (default: UTF-8)")


def add_selection(parser: argparse.ArgumentParser) -> None:
    text = "only these partitions, as in 'day>=2026-01-01 and country=de'; repeatable"
    parser.add_argument("--where", action="append", default=[], metavar="CONDITIONS", help=text)
    text = "refuse a partition that has no _SUCCESS"
    parser.add_argument("--require-success", "--require_success", action="store_true", help=text)


def read_options(args: argparse.Namespace) -> ReadOptions:
    return ReadOptions(**{field.name: getattr(args, field.name) for field in dataclasses.fields(ReadOptions)})


def files_in(paths: list[str], args: argparse.Namespace) -> dict[DataFile, str]:
    if len(paths) == 1 and ("://" in paths[0].partition(",")[2] or not storage.stat(storage.qualify(paths[0], False))):
        paths = split_list(paths[0])
    selection = Selection.parse(args.where, args.require_success)
    return find_files([storage.qualify(path, on_cluster=False) for path in paths], selection)
