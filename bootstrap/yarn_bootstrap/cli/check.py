"""Build a job in one process on a few batches, take steps, evaluate and export. Nothing is written to its folders."""

import argparse
import math
import sys
from typing import Any

from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.client import check, local
from yarn_bootstrap.protocol.commands import Launch

SETTINGS = Launch
LISTED = 20  # weights, the largest


def run(args: argparse.Namespace) -> int:
    if {"--help", "-h"}.intersection(args.args):
        local.show_help(args.settings)
    result = check.check(args.settings)
    emit(
        args, result, f"{args.settings.title}: check failed" if result["error"] else _text(args.settings.title, result)
    )
    if result["error"]:
        print(f"error: {result['error']}", file=sys.stderr)
    return result["exit_code"]


def _table_line(table: dict[str, Any]) -> str:
    size = f"{table['row_bytes'] * 1e6 / (1 << 20):,.0f} MiB for a million rows"
    limit = f"at most {table['max_rows']:,}" if table["max_rows"] else "no max_rows, so add those to the memory below"
    return f"table {table['name']}: {table['dimension']} numbers in a row, {size}; {limit}"


def _text(name: str, result: dict[str, Any]) -> str:
    columns, weights = result["columns"], result["weights"]
    largest = sorted(weights, key=lambda each: -each["bytes"])[:LISTED]
    width = max(map(len, [*columns, *(each["name"] for each in largest)]), default=0)
    lines = ["columns"] * bool(columns)
    lines += [f"  {n:{width}}  {each['type']}{'' if each['read'] else ', not read'}" for n, each in columns.items()]
    count, size = sum(math.prod(each["shape"]) for each in weights), sum(each["bytes"] for each in weights)
    lines += [f"weights: {count:,} numbers, {size / (1 << 20):,.1f} MiB"]
    lines += [f"  {each['name']:{width}}  {each['shape']}" for each in weights if each in largest]
    lines += [f"  and {len(weights) - LISTED:,} smaller ones"] * (len(weights) > LISTED)
    lines += list(map(_table_line, result["tables"]))
    lines += [f"metrics: {', '.join(result['metrics']) or 'none'}", *(f"note: {note}" for note in result["notes"])]
    lines += [f"to ask for: --worker-memory {result['worker_memory']} --ps-memory {result['ps_memory']}"]
    done = (
        f"{result['steps'] or 0} steps"
        + ", an evaluation" * bool(result["metrics"])
        + ", an export" * result["exported"]
    )
    return "\n".join([*lines, f"{name}: check passed ({done})"])
