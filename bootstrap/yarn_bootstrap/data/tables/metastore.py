"""Asks the Hive metastore of hive-site.xml about a table. Its answers are plain dicts, which can travel as JSON."""

import contextlib
import functools
import os
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from yarn_bootstrap import extras
from yarn_bootstrap.data.tables.thrift_transport import Transport
from yarn_bootstrap.errors import ClusterError, DataError, UsageError
from yarn_bootstrap.storage import hadoop_conf, hadoop_user

SITE_FILE = "hive-site.xml"
CONNECT_SECONDS, ANSWER_SECONDS = 20, 600  # the second is Hive's own
PARTITIONS_AT_ONCE = 300
_INSERT_ONLY_TABLES = 2  # without this capability the metastore would not even say that a table is one


def settings() -> dict[str, str]:
    """Without the `hive.` that a standalone metastore's names lack."""
    own = [os.environ.get("HIVE_CONF_DIR"), hadoop_conf.folder(), os.environ.get("SPARK_CONF_DIR")]
    homes = [f"{home}/conf" for name in ("HIVE_HOME", "SPARK_HOME") if (home := os.environ.get(name))]
    paths = [Path(folder, SITE_FILE).absolute() for folder in (*own, *homes, "/etc/hive/conf") if folder]
    if not (path := next((path for path in paths if path.exists()), None)):
        raise UsageError(
            f"a hive:// table needs {SITE_FILE}, and none is in {', '.join(str(each.parent) for each in paths)}.\n"
            "  Set HIVE_CONF_DIR to its folder. Under `submit`, name the table in an argument, so that the client asks."
        )
    found = {key.removeprefix("hive."): value for key, value in hadoop_conf.load_files([path]).items()}
    found.setdefault("metastore.uris", found.get("metastore.thrift.uris", ""))
    if not found["metastore.uris"].strip():
        raise UsageError(f"{path} has no hive.metastore.uris")
    for key, value in (("use.SSL", "true"), ("client.transport.mode", "http"), ("service.discovery.mode", "zookeeper")):
        if found.get(f"metastore.{key}", "").lower() == value:
            raise UsageError(f"cannot use a metastore with hive.metastore.{key}={value}. Name the table's folder.")
    return found


@functools.cache
def _interface() -> Any:
    return extras.load("thriftpy2", "hive").load(str(Path(__file__).with_suffix(".thrift")), "metastore_thrift")


def _plain(value: Any) -> Any:
    if hasattr(value, "thrift_spec"):
        return {name: _plain(each) for name, each in vars(value).items()}
    return list(map(_plain, value)) if isinstance(value, list) else value


class Metastore:
    """`name` is DB.TABLE."""

    def __init__(self, client: Any, name: str) -> None:
        self._client, self._name = client, name.split(".")

    def table(self) -> dict[str, Any]:
        api = _interface()
        try:
            request = api.TableRequest(*self._name, api.Capabilities([_INSERT_ONLY_TABLES]))
            return _plain(self._client.get_table_req(request).table)
        except extras.load("thriftpy2.thrift", "hive").TApplicationException as error:
            if error.type != error.UNKNOWN_METHOD:
                raise
            return _plain(self._client.get_table(*self._name))  # before Hive 2.3

    def partition_names(self) -> list[str]:
        return self._client.get_partition_names(*self._name, -1)

    def partitions(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        for start in range(0, len(names), PARTITIONS_AT_ONCE):
            for each in self._client.get_partitions_by_names(*self._name, names[start : start + PARTITIONS_AT_ONCE]):
                each.sd.cols = None  # the table's count
                yield _plain(each)


@contextlib.contextmanager
def connected(name: str) -> Iterator[Metastore]:
    api, given, thrift = _interface(), settings(), extras.load("thriftpy2.thrift", "hive")
    address, transport = _connect(given)
    kind = "compact" if given.get("metastore.thrift.compact.protocol.enabled", "").lower() == "true" else "binary"
    protocol = getattr(extras.load(f"thriftpy2.protocol.{kind}", "hive"), f"T{kind.title()}Protocol")
    try:
        client = thrift.TClient(api.Metastore, protocol(transport))
        if not transport.has_sasl:
            client.set_ugi(hadoop_user.user(hadoop_conf.load()), [])
        yield Metastore(client, name)
    except api.Absent as error:
        raise DataError(f"the metastore at {address} has no table {name} ({error.message})") from None
    except api.Refusal as error:
        raise DataError(f"the metastore at {address} refuses to describe {name}: {error.message}") from None
    except (OSError, thrift.TException) as error:
        hint = "" if transport.has_sasl else " If it needs Kerberos, set hive.metastore.sasl.enabled."
        raise ClusterError(f"the metastore at {address} gave no answer about {name}: {error}.{hint}") from error
    finally:
        transport.close()


def _connect(given: dict[str, str]) -> tuple[str, Transport]:
    """To the first of the metastores that answers."""
    refusals = []
    for address in (each.strip() for each in given["metastore.uris"].split(",") if each.strip()):
        parts = urlsplit(address)
        try:
            transport = Transport(socket.create_connection((parts.hostname, parts.port or 9083), CONNECT_SECONDS))
        except OSError as error:
            refusals.append(f"{address} ({error})")
            continue
        with contextlib.ExitStack() as stack:
            stack.callback(transport.close)
            transport.is_framed = given.get("metastore.thrift.framed.transport.enabled", "").lower() == "true"
            if given.get("metastore.sasl.enabled", "").lower() == "true":
                principal = given.get("metastore.kerberos.principal", "hive/_HOST")
                try:
                    transport.authenticate(principal.replace("_HOST", (parts.hostname or "").lower()))
                except OSError as error:
                    refusals.append(f"{address} ({error})")
                    continue
            transport.set_timeout(ANSWER_SECONDS)
            stack.pop_all()
        return address, transport
    raise ClusterError(f"cannot reach the Hive metastore: {'; '.join(refusals)}")
