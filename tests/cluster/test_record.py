"""The run record, and the lock that it is."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from yarn_bootstrap import storage
from yarn_bootstrap.errors import BootstrapError, UsageError
from yarn_bootstrap.protocol import rpc
from yarn_bootstrap.protocol.status import blank
from yarn_bootstrap.rundir import record


@pytest.fixture(params=["local", "hdfs"])
def folder(request, tmp_path):
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("hdfs_dir")


def status(run_id, address="unix:/elsewhere", host="another-machine", **known):
    return blank(run_id, supervisor={"address": address, "host": host}, **known)


def test_of_runs_that_start_at_once_one_gets_the_directory(folder):
    def start(number):
        try:
            return record.RecordWriter(folder, status(f"run {number}"))
        except UsageError:
            return None

    with ThreadPoolExecutor(6) as pool:
        assert len(list(filter(None, pool.map(start, range(6))))) == 1


def test_the_directory_is_free_once_its_run_is_over_or_its_supervisor_gone(folder):
    record.RecordWriter(folder, status("first")).close(status("first", state="failed"))
    server = rpc.Server("127.0.0.1:0", {"run_id": lambda: "second"}, "a secret that the others lack")
    record.RecordWriter(folder, status("second", f"127.0.0.1:{server.port}"))
    with pytest.raises(UsageError, match="run second is still using"):
        record.RecordWriter(folder, status("third"))

    server.close()
    record.RecordWriter(folder, status("third", "unix:/gone", socket.gethostname()))
    record.RecordWriter(folder, status("fourth"))

    assert (record.find(folder)["id"], record.find(folder, "first")["state"]) == ("fourth", "failed")


def test_a_run_that_cannot_be_asked_keeps_the_directory_until_its_record_is_old(tmp_path, monkeypatch):
    silent = record.RecordWriter(str(tmp_path), status("silent"))
    monkeypatch.setattr(record, "STALE_SECONDS", 0)
    record.RecordWriter(str(tmp_path), status("next"))
    monkeypatch.undo()

    silent.refresh(status("silent"), {})
    silent.close(status("silent"))
    assert silent.ousted


def test_a_new_attempt_finds_what_the_last_one_left(folder):
    first = record.RecordWriter(folder, status("app"))
    first.refresh(status("app", examples=5), {"the data": ["its files"]})
    first.close(status("app", examples=7))

    second = record.RecordWriter(folder, status("app"))
    assert (second.uri, second.earlier["examples"], second.files) == (first.uri, 7, {"the data": ["its files"]})


@pytest.mark.parametrize(("text", "cause"), [("{", "is no run record"), (json.dumps({"version": 2}), "Upgrade")])
def test_a_record_that_cannot_be_understood_is_named(tmp_path, text, cause):
    storage.write_bytes(str(tmp_path / "_runs/000001.json"), text.encode())
    with pytest.raises(BootstrapError, match=f"000001.json.*{cause}"):
        record.find(str(tmp_path))


def test_what_release_0_1_0_stored_still_opens(user):
    task = {"role": "worker", "index": 0, "host": "node7", "port": 1, "pid": 2, "step": 9, "state": "done"}
    later = ("gauges", "page", "tensorboard", "provenance")
    old = {key: value for key, value in status("local_1", state="succeeded", tasks=[task]).items() if key not in later}
    entry = {"id": "local_1", "name": "old", "address": "", "ckp_dir": f"{user.folder}/model", "python": ""}
    for path, content in [
        ("model/_runs/000001.json", json.dumps(old | entry | {"version": 1, "exit_code": 0, "updated": 0})),
        ("state/runs/local_1.json", json.dumps(entry | {"state": "succeeded", "started": 0})),
        ("state/logs/local_1/worker_0.log", "hello\n"),
    ]:
        storage.write_bytes(f"{user.folder}/{path}", content.encode())

    assert user("wait", "old").succeeded()["tasks"] == user("status", "model").json["tasks"] == [task]
    assert [line["text"] for line in user("logs", "old").json["lines"]] == ["hello"]
