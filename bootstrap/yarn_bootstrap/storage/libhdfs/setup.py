"""Finds libhdfs, Java and Hadoop's jars, and says so to pyarrow. Without one of them, libhdfs would crash."""

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.storage import hadoop_conf

CLASSPATH_SECONDS = 60
JVM_OPTIONS = "-Xrs -Xmx256m"  # the first leaves SIGTERM and Ctrl-C to Python
_HOMES = ("HADOOP_HOME", "HADOOP_HDFS_HOME", "HADOOP_COMMON_HOME", "HADOOP_YARN_HOME")
_VENDORS = (
    "/opt/cloudera/parcels/CDH/lib64",
    "/usr/hdp/*/usr/lib",
    "/usr/lib/hadoop/lib/native",
    "/opt/hadoop/lib/native",
    "/usr/lib64",
    "/usr/lib",
)


def prepare() -> Path:
    """Set the variables that pyarrow and libhdfs read, and return the JVM's library."""
    libhdfs, libjvm, classpath = _libhdfs(), _libjvm(), _classpath()
    java_home = next(folder for folder in libjvm.parents if (folder / "bin/java").exists())
    os.environ.update(ARROW_LIBHDFS_DIR=str(libhdfs.parent), JAVA_HOME=str(java_home), CLASSPATH=":".join(classpath))
    os.environ.setdefault("LIBHDFS_OPTS", JVM_OPTIONS)
    return libjvm


def _expanded(pattern: str) -> list[str]:
    return sorted(glob.glob(pattern))  # noqa: PTH207 (pathlib takes no absolute pattern)


def _first(what: str, patterns: Iterable[str], remedy: str) -> Path:
    tried = list(dict.fromkeys(patterns))
    if found := next((path for pattern in tried for path in _expanded(pattern)), None):
        return Path(found)
    raise UsageError("\n  ".join([f"the libhdfs client finds no {what}. It tried:", *tried, remedy]))


def _beside(command: str) -> list[str]:
    return [str(Path(found).resolve().parents[1])] if (found := shutil.which(command)) else []


def _hadoop_homes() -> list[str]:
    return [*filter(None, map(os.environ.get, _HOMES)), *_beside("hadoop")]


def _libhdfs() -> Path:
    folders = [*filter(None, [os.environ.get("ARROW_LIBHDFS_DIR")])]
    folders += [f"{home}/{below}" for home in _hadoop_homes() for below in ("lib/native", "../../lib64", "../usr/lib")]
    patterns = (f"{folder}/libhdfs.so" for folder in (*folders, *_VENDORS))
    return _first("libhdfs.so", patterns, "Set ARROW_LIBHDFS_DIR to its folder.")


def _libjvm() -> Path:
    homes = [*filter(None, [os.environ.get("JAVA_HOME")]), *_beside("java"), "/usr/lib/jvm/*", "/usr/java/*"]
    places = ("lib/server", "jre/lib/amd64/server", "lib/amd64/server")
    return _first("libjvm.so", (f"{home}/{place}/libjvm.so" for home in homes for place in places), "Set JAVA_HOME.")


def _classpath() -> list[str]:
    """A container has no CLASSPATH, and no `hadoop` on its PATH."""
    listed = hadoop_conf.load(("yarn-site.xml",)).get("yarn.application.classpath", "")
    commands = [*(f"{home}/bin/hadoop" for home in _hadoop_homes()), "hadoop"]
    sources = {
        "CLASSPATH": lambda: os.environ.get("CLASSPATH", ""),
        "yarn.application.classpath": lambda: os.path.expandvars(re.sub(r"\{\{(\w+)\}\}", r"${\1}", listed)),
        **{f"{command} classpath": lambda command=command: _asked(command) for command in commands},
    }
    for source in sources.values():
        entries = [each.strip() for each in re.split("[:,]", source()) if each.strip()]
        found = [path for each in entries for path in _expanded(each + ".jar" * each.endswith("*"))]
        if all(
            any(re.search(name, path) for path in found)
            for name in ("hadoop-(common|client-api)", "hadoop-(hdfs|client-api)")
        ):
            return [*map(str, filter(None, [hadoop_conf.folder()])), *found]
    raise UsageError(
        "\n  ".join(
            ["the libhdfs client finds no jars of Hadoop. It tried:", *sources, "Set CLASSPATH or HADOOP_HOME."]
        )
    )


def _asked(command: str) -> str:
    if not shutil.which(command):
        return ""
    try:
        return subprocess.run([command, "classpath"], capture_output=True, text=True, timeout=CLASSPATH_SECONDS).stdout
    except subprocess.TimeoutExpired:
        raise UsageError(f"gave up after {CLASSPATH_SECONDS} s of waiting for {command} classpath") from None
