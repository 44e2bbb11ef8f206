"""Real Hadoop clusters, each started once for all the tests that ask for it."""

import contextlib
import os
import subprocess
import sys
import uuid

import pytest

from support.runs import User
from yarn_bootstrap.minicluster import MiniCluster, Options

SETTINGS = {
    "dfs.blocksize": str(2**20),  # so that small files cross block boundaries
    "yarn.nodemanager.pmem-check-enabled": "true",
    "yarn.nodemanager.resource.memory.enforced": "false",  # or Hadoop 3 leaves that check to cgroups, which are off
    "yarn.nodemanager.container-monitor.interval-ms": "1000",
}


@contextlib.contextmanager
def own_cluster(root, **options):
    # The guard stops the daemons when its input closes, which also happens if pytest is killed.
    stop = [sys.executable, "-m", "yarn_bootstrap", "minicluster", "stop", root]
    guard = ["sh", "-c", 'read -r _; exec "$@"', "sh", *stop]
    with subprocess.Popen(guard, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        cluster = MiniCluster.launch(root, Options(settings=SETTINGS, **options))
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


@pytest.fixture(scope="session")
def hadoop(tmp_path_factory):
    """HDFS and YARN with two nodes, selected in os.environ. A test that disturbs a daemon must restore it."""
    if folder := os.environ.get("YARN_BOOTSTRAP_TEST_CLUSTER"):
        if not MiniCluster(folder).running():
            pytest.fail(f"YARN_BOOTSTRAP_TEST_CLUSTER names {folder}, where no cluster runs")
        source = contextlib.nullcontext(MiniCluster(folder))
    else:
        source = own_cluster(tmp_path_factory.mktemp("hadoop"))
    with source as cluster, selected(cluster):
        yield cluster


@pytest.fixture
def hdfs_dir(hadoop):
    """The URI of a new empty folder."""
    path = f"/tests/{uuid.uuid4().hex[:12]}"
    hadoop.makedirs(path)
    return hadoop.default_fs + path


@pytest.fixture(scope="session")
def _secure_cluster(tmp_path_factory):
    with own_cluster(tmp_path_factory.mktemp("secure-hadoop"), kerberos=True) as cluster:
        yield cluster


@pytest.fixture
def secure_hadoop(_secure_cluster):
    """A Kerberos cluster and a ticket for its `.user`, selected in os.environ for one test. For slow tests."""
    with selected(_secure_cluster):
        yield _secure_cluster


@pytest.fixture
def user(tmp_path, monkeypatch):
    """Runs the command in an empty folder, with a list of runs of its own."""
    monkeypatch.setenv("YARN_BOOTSTRAP_HOME", str(tmp_path / "state"))
    user = User(tmp_path)
    yield user
    user.close()
