"""What `storage` imports, and whom it takes the user for."""

import os
import pwd
import subprocess
import sys

import pytest

from yarn_bootstrap import storage

ACCOUNT = pwd.getpwuid(os.geteuid()).pw_name


@pytest.fixture(autouse=True)
def no_identity(monkeypatch, tmp_path):
    for name in ("HADOOP_USER_NAME", "HADOOP_PROXY_USER", "CONTAINER_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KRB5CCNAME", str(tmp_path / "no-ticket"))


def test_importing_is_light():
    code = "import sys, yarn_bootstrap.storage.plugin; print({'pyarrow', 'hdfs_native', 'tensorflow'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("authentication", "environment", "user"),
    [
        ("simple", {"USER": "ann"}, ACCOUNT),
        ("simple", {"HADOOP_USER_NAME": "bo"}, "bo"),
        ("simple", {"CONTAINER_ID": "c", "USER": "ann"}, "ann"),
        ("simple", {"CONTAINER_ID": "c", "USER": "ann", "HADOOP_USER_NAME": "bo"}, "bo"),
        ("kerberos", {"CONTAINER_ID": "c", "USER": "ann", "HADOOP_USER_NAME": "bo"}, "ann"),
    ],
)
def test_home(site, monkeypatch, authentication, environment, user):
    site({"fs.defaultFS": "hdfs://nn", "hadoop.security.authentication": authentication})
    site({"dfs.user.home.dir.prefix": "/home"}, "hdfs-site.xml")
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert storage.qualify("d", True) == f"hdfs://nn/home/{user}/d"
