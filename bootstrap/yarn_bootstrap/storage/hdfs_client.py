"""One file system's client, which is hdfs-native's or looks like it.

Each call has a deadline, rides out an outage and fails with an OSError.
"""

import logging
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, cast

import hdfs_native

from yarn_bootstrap.errors import StorageUnavailable, UsageError
from yarn_bootstrap.storage import hadoop_conf, hadoop_user, hdfs_errors, tokens, uris
from yarn_bootstrap.storage.retry import VARIABLE, Deadline, NoAnswer, result, start, timeout

T = TypeVar("T")

_DEFAULT_PORT = 8020
_KEY_PROVIDERS = ("hadoop.security.key.provider.path", "dfs.encryption.key.provider.uri")
_PLAIN_GREETING = b"hrpc\x09\x00\x00"  # RPC version 9, with no authentication


class Client:
    def __init__(self, scheme: str, authority: str) -> None:
        self.root = f"{scheme}://{authority}"
        self._scheme, self._authority = scheme, authority
        self._settings = hadoop_conf.load()
        self._login = hadoop_user.keytab_login()
        if (kind := os.environ.get(hadoop_user.CLIENT) or "native") not in ("native", "libhdfs"):
            raise UsageError(f"{hadoop_user.CLIENT} is native or libhdfs, not {kind!r}")
        self.is_native = kind == "native"
        if self._login and not self.is_native:
            raise UsageError("the libhdfs client takes no --keytab. Get a ticket with: kinit -kt KEYTAB PRINCIPAL")
        self.umask = hadoop_conf.umask(self._settings)
        self._native: dict[int, hdfs_native.Client] = {}  # by process, since its threads do not survive a fork
        self._silences = 0
        self._hang_ups: int | None = 0  # until the first answer
        self.closing: set[Future[None]] = set()  # calls to close that outlive their files

    def call(self, path: str, action: Callable[[hdfs_native.Client], T], *, destructive: bool = False) -> T:
        """Run `action` until it works, fails for good or the time is up.

        A `destructive` action is not sent again while it may still be under way: it could land after later writes.
        """
        uri = self.root + path
        deadline = Deadline()
        warned = False
        while True:
            seconds = deadline.left() if destructive else min(deadline.left(), deadline.seconds / 3)
            try:
                return result(start(lambda: self._attempt(action)), seconds)
            except (OSError, RuntimeError) as error:
                if known := hdfs_errors.explain(error, uri):
                    raise known from None
                cause = hdfs_errors.summary(error)
                if isinstance(error, NoAnswer):  # later calls would queue behind this one
                    self._silences += 1
                    self._native.pop(os.getpid(), None)
            if not deadline.pause():
                raise StorageUnavailable(
                    f"HDFS was unavailable for {deadline.seconds:g} s while using {uri}: {cause}\n"
                    f"  Check the address, and that HDFS is up. {VARIABLE} sets how many seconds to wait."
                )
            if not warned and deadline.seconds - deadline.left() > 5:
                logging.warning("HDFS is unavailable for %s (%s). Trying for %.0f s more", uri, cause, deadline.left())
                warned = True

    def connected(self) -> hdfs_native.Client:
        if not (native := self._native.get(os.getpid())):
            native = self._native.setdefault(os.getpid(), self._connect())
        return native

    def _connect(self) -> hdfs_native.Client:
        url, settings = self._address()
        if not self.is_native:
            from yarn_bootstrap.storage.libhdfs import client

            return cast(hdfs_native.Client, client.Client(url, settings))
        for key in _KEY_PROVIDERS:  # for any other kind the client would refuse every path, in a zone or not
            if not settings.get(key, "kms://").startswith("kms://"):
                del settings[key]
        keytab, principal = self._login or (None, None)
        # The client's own reader of site files knows no variables or includes, so it is given none to read.
        return hdfs_native.Client(url, settings, os.devnull, kerberos_principal=principal, kerberos_keytab=keytab)

    def _attempt(self, action: Callable[[hdfs_native.Client], T]) -> T:
        try:
            outcome = action(self.connected())
            self._hang_ups = None
            return outcome
        except OSError as error:
            # A NameNode that wants Kerberos says so and hangs up. The client reports only the hanging up.
            hung_up = isinstance(error, ConnectionResetError | BrokenPipeError) or "disconnected" in str(error)
            if hung_up and not hadoop_user.is_secure(self._settings) and self._wants_kerberos():
                raise RuntimeError(hdfs_errors.WANTS_KERBEROS) from None
            # So does one that refuses a proxy user.
            if isinstance(error, FileNotFoundError):
                self._hang_ups = None
            elif hung_up and self._hang_ups is not None and (proxied := hadoop_user.proxy_user()):
                self._hang_ups += 1
                if self._hang_ups > 3:
                    cause = f"The NameNode hangs up, as it does if {hadoop_user.principal()} may not act for {proxied}"
                    raise RuntimeError(f"AuthorizationException: {cause} (hadoop.proxyuser.*)") from None
            raise

    def _wants_kerberos(self) -> bool:
        if self._scheme == "viewfs" or f"dfs.ha.namenodes.{self._authority}" in self._settings:
            return False  # both come from site files, which also say how to log in
        host, port = self._host_and_port()
        with socket.create_connection((host, int(port)), timeout=2) as connection:
            connection.sendall(_PLAIN_GREETING)
            connection.shutdown(socket.SHUT_WR)
            return hdfs_errors.WANTS_KERBEROS.encode() in connection.recv(4096)

    def _address(self) -> tuple[str, dict[str, str]]:
        settings = dict(self._settings)
        # `call` does the retrying. The client only has to try each NameNode once.
        services = [names for key, names in settings.items() if key.startswith("dfs.ha.namenodes.")]
        settings["dfs.client.failover.max.attempts"] = str(max((names.count(",") + 1 for names in services), default=1))
        settings["dfs.client.failover.sleep.base.millis"] = "50"
        settings["dfs.client.socket-timeout"] = str(int(1000 * max(5, timeout() / 4)))  # then it tries another replica
        if self._scheme == "viewfs":
            # The client insists on a fallback. This one holds nothing, and nothing can be made in it.
            table = f"fs.viewfs.mounttable.{self._authority}.link"
            for scheme, authority, _ in [uris.split(to) for key, to in settings.items() if key.startswith(table)]:
                settings.setdefault(f"{table}Fallback", f"{scheme}://{authority}/.reserved/not-mounted")
            return self.root, settings
        key = f"dfs.ha.namenodes.{self._authority}"
        if key in settings:
            names = [name.strip() for name in settings[key].split(",")]
            first = self._silences % len(names)  # the client never gives up on a frozen NameNode by itself
            settings[key] = ",".join(names[first:] + names[:first])
            return self.root, settings
        host, port = self._host_and_port()
        has_tokens = hadoop_user.is_secure(settings) and tokens.VARIABLE in os.environ
        if has_tokens and settings.get("hadoop.security.token.service.use_ip", "true") == "true":
            host = socket.gethostbyname(host)  # the client finds a token only under the exact name it was given
        return f"hdfs://{host}:{port}", settings

    def _host_and_port(self) -> tuple[str, str]:
        address = self._settings.get(f"dfs.namenode.rpc-address.{self._authority}", self._authority)
        host, _, port = address.rpartition(":")
        return (host, port) if port.isdigit() else (address, str(_DEFAULT_PORT))
