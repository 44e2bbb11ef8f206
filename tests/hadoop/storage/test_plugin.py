"""`hdfs://` in real TensorFlow on real HDFS. The code under test, with most assertions, is in scenarios.py."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import hdfs_native
import pytest

from yarn_bootstrap import storage
from yarn_bootstrap.storage import retry


@pytest.fixture(scope="module")
def server(hadoop):
    command = [sys.executable, Path(__file__).with_name("scenarios.py")]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as process:
        try:
            process.before, process.after = json.loads(process.stdout.readline())
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def run(server, tmp_path):
    def run(name, *arguments, as_task=True, **environment):
        log = tmp_path / f"{name}.log"
        request = {"name": name, "arguments": arguments, "as_task": as_task, "environment": environment}
        print(json.dumps(request | {"log": str(log)}), file=server.stdin, flush=True)
        assert int(server.stdout.readline()) == 0, log.read_text()
        return log.read_text()

    return run


def test_registering_starts_no_thread_and_opens_nothing(server):
    assert server.after == server.before


def test_gfile_behaves_as_on_local_disk(run, hdfs_dir, tmp_path):
    run("files_as_on_local_disk", hdfs_dir, str(tmp_path / "local"))


@pytest.mark.parametrize(
    "name",
    ["records", "large_file", "shared_reader", "sharded_checkpoint", "saved_model", "summaries", "drop_busy_iterators"],
)
def test_unchanged_code(run, hdfs_dir, name):
    run(name, hdfs_dir)


def test_a_uri_with_no_namenode(run, hdfs_dir):
    run("saved_model", "hdfs://" + storage.resolve(hdfs_dir)[1])
    assert storage.stat(f"{hdfs_dir}/model/saved_model.pb")


@pytest.mark.parametrize("as_task", [True, False])
def test_exit_neither_hangs_nor_loses_what_is_open(run, hdfs_dir, as_task):
    assert "Traceback" not in run("leave_everything_open", hdfs_dir, as_task=as_task)
    run("nothing_was_lost", hdfs_dir)


def test_errors_have_their_own_codes(run, hadoop, hdfs_dir):
    hdfs_native.Client(hadoop.default_fs).set_permission(storage.resolve(hdfs_dir)[1], 0o755)
    run("errors", hdfs_dir, HADOOP_USER_NAME="guest")


def test_an_outage_is_not_taken_for_a_lost_peer(run, hdfs_dir, relay):
    relay.fail("frozen")
    run("unavailable", relay.through(hdfs_dir), as_task=False, **{retry.VARIABLE: "0.5"})


def test_a_broken_write_is_made_again(run, hdfs_dir, relay):
    relay.on("addBlock", skip=1, down_for=1.5)
    run("write_blocks", relay.through(hdfs_dir))
    assert not relay.triggers
    assert storage.read_bytes(f"{hdfs_dir}/file") == b"x" * 3 * 2**20


def test_a_write_that_stays_broken_fails_and_shows_no_part(run, hdfs_dir, relay):
    relay.on("addBlock", skip=1, down_for=100)
    run("write_breaks", relay.through(hdfs_dir), **{retry.VARIABLE: "2"})
    assert not relay.triggers
    assert storage.read_bytes(f"{hdfs_dir}/file") == b""


def test_ctrl_c_ends_a_wait(run, hdfs_dir, relay):
    relay.fail("frozen")
    run("interrupted", relay.through(hdfs_dir))
