"""What usually goes wrong between a user and a cluster. A check says what it found, or raises with the remedy."""

import datetime
import itertools
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable
from pathlib import Path

import skein

from yarn_bootstrap import storage
from yarn_bootstrap.errors import ClusterError, UsageError
from yarn_bootstrap.protocol.config import Placement
from yarn_bootstrap.storage import hadoop_conf, hadoop_user, tokens
from yarn_bootstrap.waiting import run_program

CALL_SECONDS = 60
FOLDERS_TRIED = 20  # of the data, for an encryption zone
CACHE_FOLDER = ".yarn-bootstrap/cache"  # in the user's home on the default file system
DEFAULT_MIB = int(Placement.worker_memory)


def before_submitting() -> None:
    """Those that start no process, and that the driver does not make."""
    configuration()
    login()
    certificate()
    home(write=False)


def java() -> str:
    done = run_program([found := str(hadoop_conf.find_java()), "-version"], CALL_SECONDS)
    if done.returncode or not (version := re.search(r'version "([^"]+)"', done.stderr)):
        raise UsageError(f"{found} does not run: {done.stderr.strip()[:300]}\n  Set JAVA_HOME to a Java that does.")
    return f"{version[1]} at {found}"


def find_yarn() -> str:
    if not (found := shutil.which("yarn")):
        raise UsageError(
            "Hadoop's `yarn` is not on PATH.\n"
            "  Add Hadoop's bin folder to it. To try YARN without a cluster: yarn-bootstrap minicluster start"
        )
    with Path(found).open("rb") as script:
        is_nodes = re.search(rb"\A#!.*\bnode|yarn\.c?js", script.read(4096))
    if is_nodes or re.search("node_modules|corepack", os.path.realpath(found)):
        raise UsageError(f"{found} is Node's package manager, not Hadoop's.\n  Put Hadoop's bin folder first on PATH.")
    return found


def yarn() -> str:
    done = run_program([found := find_yarn(), "classpath", "--glob"], CALL_SECONDS)
    if done.returncode or not (version := re.search(r"hadoop-(?:yarn-api|client-api)-?([\w.-]*)\.jar", done.stdout)):
        said = (done.stderr or done.stdout).strip()[:300]
        raise UsageError(f"`{found} classpath` names no jars of YARN: {said}\n  Put Hadoop's bin folder first on PATH.")
    return f"Hadoop {version[1]} at {found}"


def configuration() -> str:
    folder, default = hadoop_conf.folder(), hadoop_conf.default_fs()
    if not folder or not (folder / "core-site.xml").exists():
        where = f"{folder} has no core-site.xml" if folder else "no Hadoop configuration was found"
        raise UsageError(f"{where}.\n  Set HADOOP_CONF_DIR to the folder that holds core-site.xml and yarn-site.xml.")
    hadoop_conf.load(("yarn-site.xml",))
    return f"{folder}, with fs.defaultFS {default}"


def login() -> str:
    """Whether there is anything to log in with. HDFS says whether it is good."""
    if not hadoop_user.is_secure(settings := hadoop_conf.load()):
        return f"no Kerberos here; you are {hadoop_user.user(settings)}"
    if principal := hadoop_user.principal():
        return f"{principal}, by {'its keytab' if hadoop_user.keytab_login() else 'ticket'}"
    held = {token.kind: token for token in tokens.current()}
    if not held:
        raise UsageError("there is no Kerberos ticket.\n  Run kinit, or give --keytab and --principal.")
    for kind, service in ((tokens.HDFS, "HDFS"), (tokens.YARN, "YARN's ResourceManager")):
        if kind not in held or held[kind].end < time.time():
            raise UsageError(
                f"there is no Kerberos ticket, and the token file has no live {kind}, so {service} would refuse us.\n"
                "  Have the scheduler fetch one, or give --keytab and --principal."
            )
    return f"{held[tokens.HDFS].owner}, by delegation tokens"


def certificate() -> str:
    from cryptography import x509  # only here: its wheel may need a newer glibc than the nodes that run `probe` have

    folder = Path(skein.properties.config_dir)
    remedy = f"Remove skein.crt and skein.pem from {folder}, and new ones are made."
    if skein.properties.application_id or not (folder / "skein.crt").exists():
        nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
        if not (skein.properties.application_id or os.access(nearest, os.W_OK)):
            raise UsageError(
                f"Skein cannot keep its certificate in {folder}.\n  Set SKEIN_CONFIG to a folder of yours."
            )
        return f"none yet; it will be made in {folder}"
    try:
        (folder / "skein.pem").read_bytes()
        end = x509.load_pem_x509_certificate((folder / "skein.crt").read_bytes()).not_valid_after_utc
    except (OSError, ValueError) as error:
        raise UsageError(f"Skein's certificate cannot be read: {error}\n  {remedy}") from error
    if end < datetime.datetime.now(datetime.UTC):
        raise UsageError(f"Skein's certificate expired on {end:%F}.\n  {remedy}")
    return f"in {folder}, good until {end:%F}"


def home(write: bool = True) -> str:
    folder, cache = (storage.qualify(path, on_cluster=True) for path in (".", CACHE_FOLDER))
    try:
        storage.stat(folder)
    except PermissionError as error:
        raise UsageError(f"HDFS does not let us in: {error.strerror}.\n  Check the ticket, or the keytab.") from error
    try:
        storage.makedirs(cache)
        if write:
            storage.write_bytes(probe := storage.join(folder, f".yarn-bootstrap-{uuid.uuid4().hex}"), b"probe")
            storage.remove(probe)
    except PermissionError as error:
        raise UsageError(
            f"cannot write to your home, {folder}: {error.strerror}\n"
            f"  An administrator can make it yours: hdfs dfs -mkdir -p {folder}; hdfs dfs -chown USER {folder}"
        ) from error
    return f"{folder} can be written"


def encryption_zones(read: Iterable[str], written: Iterable[str | None]) -> None:
    """With Kerberos a container has only tokens, and the default client cannot give a KMS one."""
    settings = hadoop_conf.load()
    if not (hadoop_user.is_secure(settings) and settings.keys() & hadoop_conf.KEY_PROVIDERS):
        return
    from yarn_bootstrap.storage import zones

    one_a_folder = list({storage.parent(uri): uri for uri in read}.values())
    some = one_a_folder[:: max(1, len(one_a_folder) // FOLDERS_TRIED)] + one_a_folder[-1:]
    found = itertools.chain(filter(zones.holds_file, some), filter(zones.holds_folder, filter(None, written)))
    if uri := next(found, None):
        raise UsageError(
            f"{uri} is in an encryption zone, which containers cannot use through the default HDFS client.\n"
            f"  Set {hadoop_user.CLIENT}=libhdfs."
        )


def queue_names(client: skein.Client) -> str:
    return ", ".join(sorted(each.name for each in client.get_all_queues()))


def queue(client: skein.Client, name: str) -> str:
    queues = {each.name: each for each in client.get_all_queues()}
    found = next((each for known, each in queues.items() if name in (known, known.removeprefix("root."))), None)
    found = found or queues.get(name.rpartition(".")[2])
    if not found or str(found.state) != "RUNNING":
        problem = f"the queue {name} is {str(found.state).lower()}" if found else f"there is no queue {name}"
        raise UsageError(f"{problem}.\n  Give --queue one of: {queue_names(client)}")
    return f"{name} is running, and {found.percent_used:.0f}% used"


def largest_container(client: skein.Client) -> str:
    if not (nodes := [node.total_resources for node in client.get_nodes(["RUNNING"])]):
        raise ClusterError("YARN has no running node.\n  Ask an administrator, or try again later.")
    settings = hadoop_conf.load(("yarn-site.xml",))
    mib = min(max(node.memory for node in nodes), int(settings.get("yarn.scheduler.maximum-allocation-mb", 8192)))
    cores = min(max(node.vcores for node in nodes), int(settings.get("yarn.scheduler.maximum-allocation-vcores", 4)))
    if mib < DEFAULT_MIB:
        raise UsageError(
            f"the largest container has {mib} MiB, and a task asks for {DEFAULT_MIB} by default.\n"
            f"  Give --worker-memory and --ps-memory {mib}MiB. TensorFlow itself takes about 1 GiB."
        )
    gpus = max(node.gpus for node in nodes)
    return f"{mib:,} MiB and {cores} cores{f' and {gpus} GPUs' * bool(gpus)}, on {len(nodes):,} nodes"
