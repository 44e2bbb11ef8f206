"""Clusters that are set up as real ones are, and not as the minicluster is by default."""

import os
import subprocess

import pytest

from support.clusters import client_with, own_cluster, selected
from support.counting import COUNTING, saved, write_data
from support.runs import ON_NODE
from yarn_bootstrap import storage
from yarn_bootstrap.minicluster import kerberos

pytestmark = pytest.mark.slow


def hadoop_command(*args):
    subprocess.run(args, check=True, timeout=100)


def test_a_full_quota_is_named_and_gets_its_room_back(user, hdfs_dir):
    storage.makedirs(model := f"{hdfs_dir}/model")
    hadoop_command("hdfs", "dfsadmin", "-setSpaceQuota", "6m", model)
    flags = ["--data_dir", write_data(f"{hdfs_dir}/data"), "--epochs=1", "--records=2000000", f"--ckp_dir={model}"]

    error = user("run", COUNTING, "--", *flags).failed()

    assert f"cannot save a checkpoint in {model}: its disk or quota is full" in error and "OOM" not in error
    assert not [entry.uri for entry in storage.listdir(model) if "ckpt" in entry.uri]


@pytest.fixture(scope="module")
def _strict_cluster(tmp_path_factory):
    """Its containers get an empty folder for their settings, and a limit on their virtual memory."""
    variables = f"MALLOC_ARENA_MAX=4,HADOOP_CONF_DIR={tmp_path_factory.mktemp('private')}"
    settings = {"yarn.nodemanager.admin-env": variables, "yarn.nodemanager.vmem-check-enabled": "true"}
    with own_cluster(tmp_path_factory.mktemp("strict"), settings) as cluster:
        yield cluster


@pytest.fixture
def strict_cluster(_strict_cluster):
    with selected(_strict_cluster):
        yield _strict_cluster


def test_tasks_use_the_clients_settings(user, strict_cluster):
    write_data(storage.qualify("data", True))
    direct = strict_cluster.default_fs.removeprefix("hdfs://")
    second = {"dfs.ha.namenodes.second": "only", "dfs.namenode.rpc-address.second.only": direct}
    second["dfs.client.failover.proxy.provider.second"] = (
        "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"
    )
    user.env |= client_with(user.folder, second)

    flags = ["--data_dir=data", "--ckp_dir=hdfs://second/model", "--epochs=2"]
    status = user("submit", COUNTING, *ON_NODE, "--", *flags).succeeded()

    assert set(saved(f"{strict_cluster.default_fs}/model")["seen"]) == {2} and status["restarts"] == 0
    assert user("doctor", "--deep", *ON_NODE).code == 0


def test_keras_keeps_its_settings_in_the_container(user, strict_cluster):
    (user.folder / "job.py").write_text(
        "import os, keras\nfrom yarn_bootstrap import YarnBootstrap\nclass Job(YarnBootstrap):\n"
        "    def worker_do(self, *_): assert os.path.exists('.keras/keras.json')\nJob().start()\n"
    )
    user("submit", "job.py", *ON_NODE, "--workers=1", "--ps=0", "--worker-memory=3GiB").succeeded()


def test_a_master_that_is_killed_for_memory_is_explained(user, strict_cluster):
    error = user("submit", "ymnist", *ON_NODE, "--master-memory=512").failed(75)
    assert error.startswith("YARN killed the master for virtual memory") and "Raise --master-memory" in error


def test_with_kerberos_an_encryption_zone_is_refused_at_once(user, tmp_path_factory):
    keys = {"hadoop.security.key.provider.path": f"jceks://file{tmp_path_factory.mktemp('keys')}/keys.jceks"}
    with own_cluster(tmp_path_factory.mktemp("zones"), keys, kerberos=True, nodes=0) as cluster, selected(cluster):
        zone, plain = (storage.qualify(name, True) for name in ("zone", "plain"))
        storage.makedirs(zone)
        write_data(plain)
        hadoop_command("hadoop", "key", "create", "zone")
        cluster.kill("namenode")  # it reads the keys only as it starts
        cluster.start("namenode")
        superuser = os.environ | {"KRB5CCNAME": f"FILE:{user.folder}/superuser"}
        for command in (
            ["kinit", "-kt", kerberos.keytab(cluster.root / "kerberos", "hdfs"), kerberos.SUPERUSER],
            ["hdfs", "crypto", "-createZone", "-keyName", "zone", "-path", zone],
        ):
            subprocess.run(command, env=superuser, check=True, timeout=100)
        hadoop_command("hdfs", "dfs", "-cp", plain, f"{zone}/data")

        def dry_run(data, ckp_dir):
            return user("submit", COUNTING, *ON_NODE, "--dry-run", "--", f"--data_dir={data}", f"--ckp_dir={ckp_dir}")

        assert f"{zone}/data/part-00001 is in an encryption zone" in dry_run(f"{zone}/data", "model").failed(2)
        assert f"{zone}/new/model is in an encryption zone" in dry_run(plain, f"{zone}/new/model").failed(2)
        assert dry_run(plain, "model").code == 0
        assert [storage.name(entry.uri) for entry in storage.listdir(zone)] == [".Trash", "data"]
