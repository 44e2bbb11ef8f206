"""Writes a cluster's folder: Hadoop's site files, the client commands, and the plan that its daemons start from."""

import getpass
import random
import re
import shlex
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.minicluster import kerberos
from yarn_bootstrap.minicluster.jars import fetch_jars, find_java

MAX_NODES = 16
NAMESERVICE = "minicluster"
HADOOP = "org.apache.hadoop."
# These JVMs live briefly or do little, so the optimising compiler and a parallel collector only cost CPU.
LIGHT_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData")
OPEN_PACKAGES = ("io", "lang", "lang.reflect", "math", "net", "text", "util", "util.concurrent", "util.zip")
CLIENT_COMMANDS = {
    "dfs|fs": "fs.FsShell",
    "dfsadmin": "hdfs.tools.DFSAdmin",
    "haadmin": "hdfs.tools.DFSHAAdmin",
    "ec": "hdfs.tools.ECAdmin",
    "crypto": "hdfs.tools.CryptoAdmin",
    "key": "crypto.key.KeyShell",
    "rmadmin": "yarn.client.cli.RMAdminCLI",
    "fetchdt": "hdfs.tools.DelegationTokenFetcher",
    "application": "yarn.client.cli.ApplicationCLI application",
    "logs": "yarn.client.cli.LogsCLI",
    "node": "yarn.client.cli.NodeCLI",
}
SITE_FILES = {"yarn.scheduler.capacity.": "capacity-scheduler", "yarn.": "yarn-site", "dfs.": "hdfs-site"}
LOG4J = """\
threshold=WARN
log4j.rootLogger=${threshold},stderr
log4j.logger.org.apache.hadoop.util.NativeCodeLoader=ERROR
log4j.appender.stderr=org.apache.log4j.ConsoleAppender
log4j.appender.stderr.target=System.err
log4j.appender.stderr.layout=org.apache.log4j.PatternLayout
log4j.appender.stderr.layout.ConversionPattern=%d %p %c{1}: %m%n
"""


@dataclass(frozen=True)
class Options:
    """What kind of cluster to make. `settings` are Hadoop properties, and win over ours."""

    version: str = "3.5.0"
    nodes: int = 2
    kerberos: bool = False
    ha: bool = False
    settings: Mapping[str, str] = field(default_factory=dict)
    datanodes: int = 1

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\d+\.\d+\.\d+", self.version):
            raise UsageError(f"a Hadoop version looks like 3.4.2, not {self.version!r}")
        if not 0 <= self.nodes <= MAX_NODES:
            raise UsageError(f"a minicluster has 0 to {MAX_NODES} nodes, not {self.nodes}")
        if not 1 <= self.datanodes <= MAX_NODES:
            raise UsageError(f"a minicluster has 1 to {MAX_NODES} DataNodes, not {self.datanodes}")


@dataclass(frozen=True)
class Daemon:
    command: list[str]
    address: str  # of its web server; the KDC's only one


@dataclass(frozen=True)
class Plan:
    options: Options
    user: str
    default_fs: str
    env: dict[str, str]
    daemons: dict[str, Daemon]


def write_site(root: Path, options: Options) -> Plan:
    java, jars, user = find_java(), fetch_jars(options.version), getpass.getuser()
    conf, realm, free = root / "conf", root / "kerberos", _free_addresses()
    classpath = [str(conf), f"{jars}/web", f"{jars}/*"]
    jvm = [*LIGHT_JVM, *([f"-Djava.security.krb5.conf={realm}/krb5.conf"] if options.kerberos else [])]
    values = _base_settings(root, free)
    values["yarn.application.classpath"] = ",".join(classpath)
    values["yarn.nodemanager.admin-env"] = f"MALLOC_ARENA_MAX=4,JAVA_TOOL_OPTIONS={' '.join(jvm)}"
    values |= _ha_settings(root, free) if options.ha else {}
    values |= _kerberos_settings(realm) if options.kerberos else {}
    values |= options.settings
    _write_conf(conf, values)

    launcher = [str(java), *jvm, "-Djava.net.preferIPv4Stack=true", "-XX:+IgnoreUnrecognizedVMOptions"]
    launcher += [f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in OPEN_PACKAGES]
    launcher += ["-cp", ":".join(classpath)]
    _write_commands(root / "bin", launcher, [str(conf), *sorted(map(str, jars.glob("*.jar")))])

    def daemon(main: str, address: object, own: Mapping[str, object] | None = None) -> Daemon:
        heap_and_logs = ["-Xmx512m", "-Dthreshold=INFO", f"-Dhadoop.log.dir={root}/logs"]
        overrides = [f"-D{key}={value}" for key, value in (own or {}).items()]
        return Daemon([*launcher, *heap_and_logs, HADOOP + main, *overrides], str(address))

    env = {
        "JAVA_HOME": str(java.parents[1]),
        "HADOOP_CONF_DIR": str(conf),
        "SKEIN_CONFIG": str(root / "skein"),
        "SKEIN_DRIVER_JAVA_OPTIONS": " ".join(jvm),
    }
    daemons = {}
    if options.kerberos:
        env |= kerberos.variables(realm)
        daemons["kdc"] = Daemon([kerberos.tool("krb5kdc"), "-n"], next(free))
        kerberos.create_realm(realm, daemons["kdc"].address, user)
    for name in ("namenode0", "namenode1") if options.ha else ("namenode",):
        own: dict[str, object] = {"dfs.namenode.name.dir": f"file://{root}/{name}"}
        own |= {"dfs.ha.namenode.id": name} if options.ha else {}
        web = values["dfs.namenode.http-address" + (f".{NAMESERVICE}.{name}" if options.ha else "")]
        daemons[name] = daemon("hdfs.server.namenode.NameNode", web, own)
    daemons["datanode"] = daemon("hdfs.server.datanode.DataNode", values["dfs.datanode.http.address"])
    for name in (f"datanode{n}" for n in range(1, options.datanodes)):
        own = {f"dfs.datanode.{service}address": next(free) for service in ("", "ipc.", "http.")}
        own["dfs.datanode.data.dir"] = f"file://{root}/{name}"
        daemons[name] = daemon("hdfs.server.datanode.DataNode", own["dfs.datanode.http.address"], own)
    web = values["yarn.resourcemanager.webapp.address"]
    daemons["resourcemanager"] = daemon("yarn.server.resourcemanager.ResourceManager", web)
    for name in (f"nodemanager{n}" for n in range(options.nodes)):
        own = {f"yarn.nodemanager.{key}address": next(free) for key in ("", "localizer.", "webapp.")}
        own |= {f"yarn.nodemanager.{kind}-dirs": root / name / kind for kind in ("local", "log")}
        daemons[name] = daemon("yarn.server.nodemanager.NodeManager", own["yarn.nodemanager.webapp.address"], own)

    exports = [f"export {key}={shlex.quote(value)}\n" for key, value in env.items()]
    (root / "env.sh").write_text("".join(exports) + f'export PATH={root}/bin:"$PATH"\n')
    return Plan(options, user, str(values["fs.defaultFS"]), env, daemons)


def _free_addresses() -> Iterator[str]:
    """Ports below Linux's range for outgoing connections, so that a daemon finds its own free when it restarts."""
    for port in random.SystemRandom().sample(range(15000, 32000), 2000):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        yield f"127.0.0.1:{port}"


def _base_settings(root: Path, free: Iterator[str]) -> dict[str, object]:
    services = ("", "scheduler.", "resource-tracker.", "admin.", "webapp.")
    return {
        "fs.defaultFS": f"hdfs://{next(free)}",
        "hadoop.tmp.dir": root / "data",
        "dfs.namenode.http-address": next(free),
        **{f"dfs.datanode.{service}address": next(free) for service in ("", "ipc.", "http.")},
        **{f"yarn.resourcemanager.{service}address": next(free) for service in services},
        # One machine.
        "dfs.replication": 1,
        "dfs.client.block.write.replace-datanode-on-failure.policy": "NEVER",
        "dfs.datanode.hostname": "localhost",
        "dfs.namenode.datanode.registration.ip-hostname-check": "false",
        "dfs.namenode.fs-limits.min-block-size": 0,
        "yarn.nodemanager.hostname": "localhost",
        "yarn.scheduler.include-port-in-node-name": "true",
        "yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage": 100,
        # Quick to start, and to hand out containers.
        "dfs.heartbeat.interval": 1,
        "dfs.namenode.safemode.extension": 0,
        "yarn.resourcemanager.connect.retry-interval.ms": 1000,
        "yarn.resourcemanager.nodemanagers.heartbeat-interval-ms": 250,
        # Room.
        "yarn.nodemanager.resource.memory-mb": 8192,
        "yarn.nodemanager.resource.cpu-vcores": 8,
        "yarn.nodemanager.vmem-check-enabled": "false",
        "yarn.scheduler.minimum-allocation-mb": 128,
        "yarn.scheduler.capacity.root.queues": "default",
        "yarn.scheduler.capacity.root.default.capacity": 100,
        "yarn.scheduler.capacity.maximum-am-resource-percent": 1.0,
        # Containers' logs go to HDFS, and also stay on the node for a day.
        "yarn.log-aggregation-enable": "true",
        "yarn.nodemanager.delete.debug-delay-sec": 86400,
    }


def _ha_settings(root: Path, free: Iterator[str]) -> dict[str, object]:
    return {
        "fs.defaultFS": f"hdfs://{NAMESERVICE}",
        "dfs.nameservices": NAMESERVICE,
        f"dfs.ha.namenodes.{NAMESERVICE}": "namenode0,namenode1",
        **{f"dfs.namenode.{k}-address.{NAMESERVICE}.namenode{n}": next(free) for k in ("rpc", "http") for n in (0, 1)},
        "dfs.namenode.shared.edits.dir": f"file://{root}/edits",
        "dfs.ha.fencing.methods": "shell(true)",
        f"dfs.client.failover.proxy.provider.{NAMESERVICE}": (
            HADOOP + "hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"
        ),
    }


def _kerberos_settings(realm: Path) -> dict[str, object]:
    values: dict[str, object] = {
        "hadoop.security.authentication": "kerberos",
        "dfs.block.access.token.enable": "true",
        "ignore.secure.ports.for.testing": "true",  # a secure DataNode otherwise needs root or HTTPS
        "yarn.log-aggregation-enable": "false",  # a secure NodeManager needs libhadoop.so for it
    }
    for prefix in ("dfs.namenode", "dfs.datanode"):
        values[f"{prefix}.kerberos.principal"] = f"hdfs/_HOST@{kerberos.REALM}"
        values[f"{prefix}.keytab.file"] = kerberos.keytab(realm, "hdfs")
    for prefix in ("yarn.resourcemanager", "yarn.nodemanager"):
        values[f"{prefix}.principal"] = f"yarn/_HOST@{kerberos.REALM}"
        values[f"{prefix}.keytab"] = kerberos.keytab(realm, "yarn")
    return values


def _write_conf(folder: Path, values: Mapping[str, object]) -> None:
    files = {name: ElementTree.Element("configuration") for name in ("core-site", *SITE_FILES.values())}
    for key, value in values.items():
        name = next((name for prefix, name in SITE_FILES.items() if key.startswith(prefix)), "core-site")
        row = ElementTree.SubElement(files[name], "property")
        ElementTree.SubElement(row, "name").text = key
        ElementTree.SubElement(row, "value").text = str(value)
    folder.mkdir()
    for name, tree in files.items():
        ElementTree.indent(tree)
        ElementTree.ElementTree(tree).write(folder / f"{name}.xml")
    (folder / "log4j.properties").write_text(LOG4J)


def _write_commands(folder: Path, launcher: list[str], classpath: list[str]) -> None:
    """Maven has Hadoop's classes but not its shell scripts, so these stand in for them."""
    cases = [f'{verb}) exec {shlex.join(launcher)} {HADOOP}{main} "$@";;' for verb, main in CLIENT_COMMANDS.items()]
    cases.append(f"classpath) echo {shlex.quote(':'.join(classpath))};;")
    cases.append(f"*) echo 'the minicluster has only: classpath|{'|'.join(CLIENT_COMMANDS)}' >&2; exit 2;;")
    folder.mkdir()
    for name in ("hadoop", "hdfs", "yarn"):
        (folder / name).write_text(
            "\n".join(["#!/bin/sh", "verb=$1; [ $# = 0 ] || shift", "case $verb in", *cases, "esac\n"])
        )
        (folder / name).chmod(0o755)
