"""Train on YARN, and follow the run to its end."""

import argparse
import re
from collections.abc import Sequence
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.cli import options
from yarn_bootstrap.cli.output import emit
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.protocol.config import Request
from yarn_bootstrap.protocol.messages import ROLES
from yarn_bootstrap.protocol.status import Status

LEAST_MIB = 256
MAX_TAGS = 8  # YARN takes 10, and two are ours
ONLY_ON_YARN = ("env", "max_memory", "dry_run", "detach", "node_label", "worker_node_label", "tag", "file", "archive")


def _mebibytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([MGT])(?:I?B)?)?", text.strip().upper())
    mib = match and round(float(match[1]) * 1024 ** "MGT".index(match[2] or "M"))
    if not mib or mib < LEAST_MIB:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size like 4GiB or 1536MiB, of {LEAST_MIB} MiB or more")
    return mib


def _one(text: str) -> list[str]:
    return [text]


def _names(text: str) -> list[str]:
    if not re.fullmatch(r"[!-+\--~]{1,100}(,[!-+\--~]{1,100})*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of names, of up to 100 ASCII characters and no space")
    return text.split(",")


def _file_system(text: str) -> list[str]:
    if not (root := re.match(r"[a-z][a-z0-9+.-]*://[^/\s]+", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like hdfs://NAMESERVICE")
    return [root[0]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_request(parser)
    parser.add_argument("--again", action="store_true", help="run, even if this --name has succeeded on the same work")
    add_placement(parser)


def add_placement(parser: argparse.ArgumentParser, roles: Sequence[str] = ROLES) -> None:
    group = parser.add_argument_group("on YARN")
    group.add_argument("--env", help="an archive, or the path of a Python on the nodes (default: this environment)")
    group.add_argument("--queue", default="default")
    for role in roles:
        group.add_argument(f"--{role}-memory", type=_mebibytes, default=2048, metavar="SIZE", help="default: 2GiB")
        group.add_argument(f"--{role}-cores", type=options.count, default=1, metavar="N", help="default: 1")
    text = "the most that a task returns with after YARN killed it for memory (default: 4 times its own)"
    group.add_argument("--max-memory", type=_mebibytes, metavar="SIZE", help=text)
    group.add_argument("--node-label", default="", metavar="LABEL", help="for all containers")
    group.add_argument("--worker-node-label", default="", metavar="LABEL", help="for the workers")
    for flag, kind, metavar, text in (
        ("--tag", _names, "A,B", "for YARN's list of applications"),
        ("--file", _one, "FILE[#NAME]", "put it in each container's folder; local, or hdfs://"),
        ("--archive", _one, "FILE[#NAME]", "unpack it there"),
        ("--file-system", _file_system, "URI", "get a token for it, though no argument of the job names it"),
        ("--allow-view", _names, "USER,@GROUP", "who may see the application beside you, or *"),
        ("--allow-modify", _names, "USER,@GROUP", "who may kill it beside you, or *"),
    ):
        group.add_argument(flag, type=kind, action="extend", default=[], metavar=metavar, help=f"{text}; repeatable")
    group.add_argument("--dry-run", action="store_true", help="print the Skein spec, and send nothing")
    group.add_argument("--detach", action="store_true", help="return once the run has started")


def run(args: argparse.Namespace) -> int:
    status, interrupted = send(args, options.request(args, on_cluster=True), args.code)
    return options.conclude(args, status, interrupted) if status else 0


def perform(args: argparse.Namespace) -> dict[str, Any]:
    """The run's last status, or after a dry run the spec."""
    request = options.request(args, on_cluster=True)
    return dict(_rehearse(args, request, args.code).to_dict()) if args.dry_run else _submit(args, request, args.code)[0]


def send(args: argparse.Namespace, request: Request, code: Sequence[str]) -> tuple[Status | None, bool]:
    """The run's last status, or None after a dry run, and whether following it was interrupted."""
    if not args.dry_run:
        return _submit(args, request, code)
    application = _rehearse(args, request, code)
    emit(args, application.to_dict(), application.to_yaml())
    return None, False


def _rehearse(args: argparse.Namespace, request: Request, code: Sequence[str]) -> Any:
    from yarn_bootstrap.client.yarn import submit

    submit.check(request, code, args.env)
    submit.check_directory(request)
    return submit.prepare(request, _placement(args, request), code, args.env, dry_run=True)[0]


def _submit(args: argparse.Namespace, request: Request, code: Sequence[str]) -> tuple[Status, bool]:
    from yarn_bootstrap.client.interrupts import Interrupts
    from yarn_bootstrap.client.run import Run
    from yarn_bootstrap.client.yarn import fingerprint, idempotency, preflight, submit
    from yarn_bootstrap.client.yarn.driver import Driver

    preflight.before_submitting()
    with Driver() as driver:
        inputs = submit.check(request, code, args.env)
        application, python = submit.prepare(request, _placement(args, request), code, args.env, dry_run=False)

        def start() -> Run:
            submit.check_directory(request)
            submit.check_nodes(driver, application)
            interrupts.is_immediate = False  # from here on there is an application, which must not be left behind
            return submit.send(driver, application, python)

        with Interrupts() as interrupts:
            with interrupts.immediate():
                if request.name and "again" in args:  # `predict` has a name too, but makes no claim to it
                    shipped = {name: each.source for name, each in application.master.files.items()}
                    ours = fingerprint.of(request, python, shipped, inputs)
                    run = idempotency.submit(driver, application, ours, args.again, start)
                else:
                    run = start()
            limits = request.limits
            status = submit.follow(run, interrupts, limits.allocation_timeout, args.detach, limits.timeout)
    return status, interrupts.count > 0


def _placement(args: argparse.Namespace, request: Request) -> Any:
    """This uploads the extra files."""
    from yarn_bootstrap.client.yarn import preflight, spec
    from yarn_bootstrap.packaging import extra_files

    roles = [role for role, count in request.counts.items() if count]
    memory, cores = ({role: getattr(args, f"{role}_{what}") for role in roles} for what in ("memory", "cores"))
    if min(cores.values()) < 1:
        raise UsageError("a task needs at least 1 core")
    if len(set(args.tag)) > MAX_TAGS:
        raise UsageError(f"a run has at most {MAX_TAGS} tags of yours, not {len(set(args.tag))}")
    cache = storage.qualify(preflight.CACHE_FOLDER, on_cluster=True)
    return spec.Placement(
        memory,
        cores,
        args.max_memory,
        args.queue,
        args.node_label,
        args.worker_node_label,
        args.tag,
        extra_files.prepare_files(args.file, args.archive, cache, args.dry_run),
        args.file_system,
        args.allow_view,
        args.allow_modify,
    )
