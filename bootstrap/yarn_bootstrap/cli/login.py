"""The flags by which any command logs in without a ticket, or acts for another user."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from yarn_bootstrap.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("logging in")
    group.add_argument("--keytab", metavar="FILE", help="with --principal, in place of a ticket; it is not shipped")
    group.add_argument("--principal", metavar="NAME")
    group.add_argument("--proxy-user", metavar="USER", help="act as this user")


@contextlib.contextmanager
def applied(args: argparse.Namespace) -> Iterator[None]:
    """They become variables, which the HDFS client, Skein's driver and a local run's tasks all follow."""
    is_given = any(getattr(args, name, None) is not None for name in ("keytab", "principal", "proxy_user"))
    changes = _variables(args) if is_given else {}
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _variables(args: argparse.Namespace) -> dict[str, str]:
    from yarn_bootstrap.storage import hadoop_conf, hadoop_user

    if "" in (args.keytab, args.principal, args.proxy_user):
        raise UsageError("--keytab, --principal or --proxy-user is empty. Is a variable in the command unset?")
    is_secure = hadoop_user.is_secure(hadoop_conf.load())
    given = {
        hadoop_user.KEYTAB: args.keytab and str(Path(args.keytab).expanduser().absolute()),
        hadoop_user.PRINCIPAL: args.principal,
        hadoop_user.PROXY_USER if is_secure else "HADOOP_USER_NAME": args.proxy_user,
    }
    return {name: value for name, value in given.items() if value}
