"""Score data with a SavedModel, into a folder of Parquet files that has each row once, and appears whole."""

import argparse
import logging
import sys
import uuid

from yarn_bootstrap import storage
from yarn_bootstrap.cli import options, submit
from yarn_bootstrap.cli.data_options import add_read_options, add_selection, read_options
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.cli.run import train
from yarn_bootstrap.client import registry
from yarn_bootstrap.data.blocks import BLOCK_ROWS
from yarn_bootstrap.errors import INTERRUPTED_EXIT_CODE, UsageError
from yarn_bootstrap.predict import destination
from yarn_bootstrap.predict.config import JOB, PredictConfig, find_model
from yarn_bootstrap.protocol.config import Request
from yarn_bootstrap.protocol.messages import WORKER
from yarn_bootstrap.protocol.status import Status
from yarn_bootstrap.rundir.record import LIVE_STATES
from yarn_bootstrap.storage.uris import split_list


def _pair(text: str) -> tuple[str, str]:
    name, _, column = text.partition("=")
    if not (name and column):
        raise argparse.ArgumentTypeError(f"{text!r} is not like INPUT=COLUMN")
    return name, column


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a SavedModel, or an --export_dir for its newest version")
    parser.add_argument("data", metavar="DATA", help="a file, folder, glob or comma-separated list")
    parser.add_argument("dest", metavar="DEST", help="a new or empty folder")
    for flag, text in (("--keep", "columns to carry through unchanged"), ("--outputs", "(default: all)")):
        parser.add_argument(flag, type=lambda text: text.split(","), action="extend", metavar="A,B", help=text)
    parser.add_argument("--signature", metavar="NAME", help="default: serving_default, or the only one")
    text = "feed an input from a column of another name; repeatable"
    parser.add_argument("--input", type=_pair, action="append", default=[], metavar="INPUT=COLUMN", help=text)
    text = f"the most rows that the model gets at once (default and limit: {BLOCK_ROWS})"
    parser.add_argument("--batch-size", "--batch_size", type=options.count, default=BLOCK_ROWS, metavar="N", help=text)
    parser.add_argument("--skip-bad", "--skip_bad", action="store_true", help="leave out bad records, and count them")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier predictions")
    parser.add_argument("--workers", type=options.count, default=2, metavar="N", help="default: 2")
    parser.add_argument("--name", default="predict", help="by which other commands find the run (default: predict)")
    parser.add_argument("--yarn", action="store_true", help="run on YARN; a path with no scheme is then on its HDFS")
    add_selection(parser)
    add_read_options(parser)
    submit.add_placement(parser, [WORKER])
    options.add_task_settings(parser)
    options.add_limits(parser)


def run(args: argparse.Namespace) -> int:
    config = _config(args)
    job_args = [f"--order={config.to_json()}"]
    if not args.yarn:  # the run's record goes there
        job_args.append(f"--ckp_dir={registry.home() / 'predictions' / uuid.uuid4().hex}")
    settings = {"limits": options.limits(args), **options.task_settings(args)}
    request = Request(JOB, job_args, args.name, args.workers, ps=0, min_workers=1, **settings)
    status, interrupted = submit.send(args, request, []) if args.yarn else train(request, [])
    return _conclude(args, config, status, interrupted) if status else 0


def _config(args: argparse.Namespace) -> PredictConfig:
    """Refuse what is sure to fail, before anything starts."""
    if not args.yarn and (flag := next((f for f in submit.ONLY_ON_YARN if getattr(args, f)), "")):
        raise UsageError(f"--{flag.replace('_', '-')} needs --yarn")
    if args.batch_size < 1:
        raise UsageError("--batch-size is 1 or more")
    if not all(map(str.strip, (args.model, args.data, args.dest))):
        raise UsageError("MODEL, DATA or DEST is empty. Is a variable in the command unset?")
    paths = split_list(args.data)
    if paths[1:] and "://" not in paths[-1] and storage.stat(storage.qualify(args.data, args.yarn)):
        paths = [args.data]  # a name with a comma in it
    config = PredictConfig(
        model=find_model(storage.qualify(args.model, args.yarn)),
        data=[storage.qualify(path, args.yarn) for path in paths],
        dest=storage.qualify(args.dest, args.yarn).rstrip("/"),
        workers=args.workers,
        signature=args.signature,
        inputs=dict(args.input),
        outputs=list(dict.fromkeys(args.outputs or ())),
        keep=list(dict.fromkeys(args.keep or ())),
        batch_size=args.batch_size,
        skip_bad=args.skip_bad,
        overwrite=args.overwrite,
        options=read_options(args),
        where=args.where,
        require_success=args.require_success,
    )
    config.files()
    destination.refuse_to_replace(config)
    return config


def _conclude(args: argparse.Namespace, config: PredictConfig, status: Status, interrupted: bool) -> int:
    result = status | {"model": config.model, "dest": config.dest, "records": None}
    text = f"{status['name']} ({status['id']}): {status['state']}"
    if status["state"] not in LIVE_STATES:
        try:
            destination.Destination(config, status["id"]).tidy()
        except OSError as error:
            logging.warning("an unfinished folder is left behind: %s", error)
    if status["state"] == "succeeded":
        receipt = destination.receipt(config.dest)  # the run's own counts include what lost workers did in vain
        result |= {"records": receipt["records"], "examples": receipt["records"], "skipped_records": receipt["skipped"]}
        skipped = f" (records skipped: {receipt['skipped']:,})" if receipt["skipped"] else ""
        text += f"\n  wrote {receipt['records']:,} rows to {config.dest}{skipped}\n  model: {config.model}"
    emit(args, result, text)
    if status["error"]:
        print(f"error: {status['error']}", file=sys.stderr)
    return INTERRUPTED_EXIT_CODE if interrupted and status["state"] == "stopped" else status["exit_code"] or 0
