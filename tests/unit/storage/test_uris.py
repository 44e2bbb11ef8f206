"""Paths, site files and the user's name. No cluster is needed."""

import os
import pwd

import pytest

from yarn_bootstrap import storage
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.storage import hadoop_conf, retry

ACCOUNT = pwd.getpwuid(os.geteuid()).pw_name
XINCLUDE = 'xmlns:xi="http://www.w3.org/2001/XInclude"'


@pytest.fixture(autouse=True)
def no_identity(monkeypatch, tmp_path):
    for name in ("HADOOP_USER_NAME", "HADOOP_PROXY_USER", "CONTAINER_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("KRB5CCNAME", str(tmp_path / "no-ticket"))


@pytest.mark.parametrize(
    ("uri", "parent", "name"),
    [
        ("hdfs://nn:1/a/b/", "hdfs://nn:1/a", "b"),
        ("hdfs://nn:1/a", "hdfs://nn:1/", "a"),
        ("hdfs://nn:1", "hdfs://nn:1/", ""),
        ("hdfs:///a?b#c", "hdfs:///", "a?b#c"),
        ("/a", "/", "a"),
        ("/", "/", ""),
        ("a", ".", "a"),
    ],
)
def test_parent_and_name(uri, parent, name):
    assert (storage.parent(uri), storage.name(uri)) == (parent, name)


def test_join():
    assert storage.join("hdfs://nn", "a/", "/b", "", "c") == "hdfs://nn/a/b/c"
    assert storage.join("hdfs:///", "a") == "hdfs:///a"


@pytest.mark.parametrize(
    ("path", "locally", "on_cluster"),
    [
        ("/d/part-?[0-9]*", "/d/part-?[0-9]*", "hdfs://nn:1/d/part-?[0-9]*"),
        ("./d/", "/d", f"hdfs://nn:1/user/{ACCOUNT}/d"),
        ("hdfs:///a//b/../d", "hdfs://nn:1/a/d", "hdfs://nn:1/a/d"),
        ("hdfs:/d", "hdfs://nn:1/d", "hdfs://nn:1/d"),
        ("hdfs://other/d", "hdfs://other/d", "hdfs://other/d"),
        ("file:///d", "/d", "file:///d"),
        ("package://p/d", "package://p/d", "package://p/d"),
    ],
)
def test_qualify(site, monkeypatch, path, locally, on_cluster):
    site({"fs.defaultFS": "hdfs://nn:1/"})
    monkeypatch.chdir("/")
    assert (storage.qualify(path, False), storage.qualify(path, True)) == (locally, on_cluster)
    assert storage.qualify(on_cluster, True) == on_cluster


@pytest.mark.parametrize(
    ("path", "words"), [("", "empty"), ("hdfs:///d", "HADOOP_CONF_DIR"), ("file://host/d", "three slashes")]
)
def test_a_path_that_means_nothing_is_refused(site, path, words):
    site({})
    with pytest.raises(UsageError, match=words):
        storage.qualify(path, True)


def test_an_unknown_scheme_is_refused():
    with pytest.raises(UsageError, match="hfds://nn/d"):
        storage.stat("hfds://nn/d")


def test_package_files():
    assert b"class StorageUnavailable" in storage.read_bytes("package://yarn_bootstrap/errors.py")
    folder = "package://yarn_bootstrap/storage"
    assert f"{folder}/uris.py" in [entry.uri for entry in storage.listdir(folder)]
    with pytest.raises(FileNotFoundError, match="package://not_installed/x"):
        storage.read_bytes("package://not_installed/x")


def test_site_files_are_read_as_hadoop_reads_them(site, monkeypatch):
    monkeypatch.setenv("NN_HOST", "nn")
    monkeypatch.setenv("EMPTY", "")
    site({"port": " 9000\n", "loop": "${loop}"}, "vendor.xml")
    site("<property><name>entity</name><value>yes</value></property>", "entity.xml")
    site(f"""<!DOCTYPE configuration [<!ENTITY more SYSTEM "entity.xml">]><configuration {XINCLUDE}>
        <xi:include href="vendor.xml"/> <xi:include href="absent.xml"><xi:fallback/></xi:include> &more;
        <property><name>fs</name><value>hdfs://${{env.NN_HOST}}:${{port}}</value><final>true</final></property>
        <property name="defaults" value="${{env.EMPTY:-a}},${{env.EMPTY-b}},${{env.NOT_SET-c}},${{unknown}}"/>
        </configuration>""")
    site({"fs": "overridden"}, "hdfs-site.xml")
    expected = {"port": "9000", "loop": "${loop}", "entity": "yes", "fs": "hdfs://nn:9000"}
    assert hadoop_conf.load() == expected | {"defaults": "a,,c,${unknown}"}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("<property>", "core-site.xml"),
        ('<xi:include href="absent.xml"/>', "absent.xml"),
        ('<xi:include href="core-site.xml"/>', "includes itself"),
    ],
)
def test_a_broken_site_file_is_named(site, body, words):
    site(f"<configuration {XINCLUDE}>{body}</configuration>")
    with pytest.raises(UsageError, match=words):
        hadoop_conf.load()


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "inf"])
def test_a_wrong_timeout_is_refused(monkeypatch, value):
    monkeypatch.setenv(retry.VARIABLE, value)
    with pytest.raises(UsageError, match=retry.VARIABLE):
        retry.timeout()
