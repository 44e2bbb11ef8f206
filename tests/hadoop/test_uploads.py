"""What is uploaded to HDFS, and when."""

from pathlib import Path

import pytest

from support.environments import write_files, write_tar
from yarn_bootstrap import storage
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.packaging import archive
from yarn_bootstrap.packaging.code import prepare_code
from yarn_bootstrap.packaging.environment import prepare_environment


def test_the_name_on_hdfs_follows_the_content(tmp_path, hdfs_dir):
    job = write_files(tmp_path, {"job.py": "A = 1"}) / "job.py"
    uri = prepare_code(job, [], False, hdfs_dir, dry_run=True)
    assert storage.listdir(hdfs_dir) == []
    assert prepare_code(job, [], False, hdfs_dir, dry_run=False) == uri
    uploaded = storage.stat(uri)
    job.touch()
    assert prepare_code(job, [], False, hdfs_dir, dry_run=False) == uri
    assert storage.listdir(hdfs_dir) == [uploaded]
    job.write_text("A = 2")
    assert prepare_code(job, [], False, hdfs_dir, dry_run=True) != uri
    assert prepare_code(None, [], False, hdfs_dir, dry_run=False) is None


@pytest.fixture(autouse=True)
def own_hash_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "hashes"))


def test_a_local_archive_is_uploaded_once_and_one_on_hdfs_is_used_in_place(tmp_path, hdfs_dir):
    local = write_tar(tmp_path / "a.tar.gz", {"bin/python": archive.Link("python3"), "bin/python3": b"#!"})
    planned = prepare_environment(local, hdfs_dir, dry_run=True)
    assert planned.python == "environment/bin/python"
    assert storage.listdir(hdfs_dir) == []

    assert prepare_environment(local, hdfs_dir, dry_run=False) == planned
    assert storage.read_bytes(planned.archive) == Path(local).read_bytes()
    uploaded = storage.listdir(hdfs_dir)
    renamed = Path(local).rename(tmp_path / "b.tgz")
    assert prepare_environment(str(renamed), hdfs_dir, dry_run=False) == planned
    assert prepare_environment(planned.archive, hdfs_dir, dry_run=False) == planned
    assert storage.listdir(hdfs_dir) == uploaded
    with pytest.raises(UsageError, match=r"there is no file hdfs://.*absent\.tar\.gz"):
        prepare_environment(f"{hdfs_dir}/absent.tar.gz", hdfs_dir, dry_run=True)
