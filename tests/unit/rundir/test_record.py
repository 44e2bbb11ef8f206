"""The run record, and the lock that it is."""

import json

import pytest

from yarn_bootstrap import storage
from yarn_bootstrap.errors import BootstrapError
from yarn_bootstrap.protocol.status import blank
from yarn_bootstrap.rundir import record


def status(run_id, address="unix:/elsewhere", host="another-machine", **known):
    return blank(run_id, supervisor={"address": address, "host": host}, **known)


def test_a_run_that_cannot_be_asked_keeps_the_directory_until_its_record_is_old(tmp_path, monkeypatch):
    silent = record.RecordWriter(str(tmp_path), status("silent"))
    monkeypatch.setattr(record, "STALE_SECONDS", 0)
    record.RecordWriter(str(tmp_path), status("next"))
    monkeypatch.undo()

    silent.refresh(status("silent"), {})
    silent.close(status("silent"))
    assert silent.ousted


@pytest.mark.parametrize(("text", "cause"), [("{", "is no run record"), (json.dumps({"version": 2}), "Upgrade")])
def test_a_record_that_cannot_be_understood_is_named(tmp_path, text, cause):
    storage.write_bytes(str(tmp_path / "_runs/000001.json"), text.encode())
    with pytest.raises(BootstrapError, match=f"000001.json.*{cause}"):
        record.find(str(tmp_path))
