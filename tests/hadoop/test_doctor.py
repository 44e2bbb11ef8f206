"""doctor, and the checks that submit makes by itself."""

import datetime
import os
import sys

import pytest
import skein
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from support.runs import ON_NODE


def problems(result):
    return {each["name"]: f"{each['detail']} {each['remedy']}" for each in result.json["checks"] if each["ok"] is False}


def expired_certificate(folder):
    skein.Security.new_credentials().to_directory(str(folder))
    key = serialization.load_pem_private_key((folder / "skein.pem").read_bytes(), None)
    name, then = x509.Name.from_rfc4514_string("CN=skein-internal"), datetime.datetime(2020, 1, 1)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, then, then.replace(year=2021))
    (folder / "skein.crt").write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    return str(folder)


def test_a_sound_cluster_passes_but_for_a_queue_that_it_lacks(user, hadoop):
    result = user("doctor", "--queue=night")
    assert result.code == 2 and list(problems(result)) == ["queue"] and len(result.json["checks"]) == 9
    assert "there is no queue night. Give --queue one of:" in problems(result)["queue"]
    assert "default" in problems(result)["queue"]


@pytest.mark.slow
def test_each_fault_has_its_remedy_in_doctor_and_in_submit(user, hadoop):
    (nodes := user.folder / "bin/yarn").parent.mkdir()
    nodes.write_text("#!/usr/bin/env node\n")
    nodes.chmod(0o755)
    old = {"SKEIN_CONFIG": expired_certificate(user.folder / "skein")}
    for env, name, cause, remedy in [
        ({"JAVA_HOME": "/nowhere"}, "Java", "has no bin/java", "Set JAVA_HOME"),
        ({"PATH": f"{nodes.parent}:{os.environ['PATH']}"}, "yarn", "Node's package manager", "first on PATH"),
        (old | {"HADOOP_CONF_DIR": str(user.folder)}, "configuration", "has no core-site.xml", "HADOOP_CONF_DIR"),
        (old, "Skein's certificate", "expired on 2021-01-01", "Remove skein.crt and skein.pem"),
        ({"HADOOP_USER_NAME": "newcomer"}, "HDFS home", "cannot write to your home", "hdfs dfs -chown"),
    ]:
        for text in (problems(user("doctor", env=env))[name], user("submit", "ymnist", *ON_NODE, env=env).failed(2)):
            assert cause in text and remedy in text


@pytest.mark.slow
def test_a_container_tries_a_node(user, hadoop):
    result = user("doctor", "--deep", *ON_NODE)
    found = {each["name"]: each["detail"] for each in result.json["checks"]}
    assert result.code == 0 and "TensorFlow 2.22" in found["environment on a node"]
    assert found["glibc on a node"] == os.confstr("CS_GNU_LIBC_VERSION").split()[1] and "HDFS on a node" in found

    assert "localhost has no /opt/python" in problems(user("doctor", "--deep", "--env=/opt/python"))["a node"]
    (user.folder / "tensorflow.py").write_text("raise ImportError('no AVX')")
    (python := user.folder / "python").write_text(
        f'#!/bin/sh\nPYTHONPATH={user.folder}:$PYTHONPATH exec {sys.executable} "$@"'
    )
    python.chmod(0o755)
    assert "ImportError: no AVX" in problems(user("doctor", "--deep", f"--env={python}"))["environment on a node"]
