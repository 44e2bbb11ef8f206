"""Real Hadoop clusters, each started once for all the tests that ask for it."""

import contextlib
import os
import subprocess
import sys
import uuid

import pytest

from support.clusters import own_cluster, selected
from support.runs import User
from yarn_bootstrap.minicluster import MiniCluster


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


@pytest.fixture
def in_new_process():
    """Runs code that uses `storage` under other variables, and returns its last line: the result or the error."""

    def run(code, **environment):
        command = [sys.executable, "-c", f"from yarn_bootstrap import storage\n{code}"]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=50)
        return (done.stdout + done.stderr).splitlines()[-1]

    return run
