"""Starts real Hadoop clusters for tests, and points this process at one."""

import contextlib
import subprocess
import sys

import pytest

from yarn_bootstrap.minicluster import MiniCluster, Options

SETTINGS = {
    "dfs.blocksize": str(2**20),  # so that small files cross block boundaries
    "yarn.nodemanager.pmem-check-enabled": "true",
    "yarn.nodemanager.resource.memory.enforced": "false",  # or Hadoop 3 leaves that check to cgroups, which are off
    "yarn.nodemanager.container-monitor.interval-ms": "1000",
}


@contextlib.contextmanager
def own_cluster(root, settings=(), **options):
    # The guard stops the daemons when its input closes, which also happens if pytest is killed.
    stop = [sys.executable, "-m", "yarn_bootstrap", "minicluster", "stop", root]
    guard = ["sh", "-c", 'read -r _; exec "$@"', "sh", *stop]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        cluster = MiniCluster.launch(root, Options(settings=SETTINGS | dict(settings), **options))
        try:
            yield cluster
        finally:
            cluster.stop()
            process.kill()


@contextlib.contextmanager
def selected(cluster):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in cluster.env.items():
            patch.setenv(name, value)
        if skein := sys.modules.get("skein"):  # it read SKEIN_CONFIG when it was imported
            patch.setitem(skein.properties._mapping, "config_dir", cluster.env["SKEIN_CONFIG"])
        yield cluster
