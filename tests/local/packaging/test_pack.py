"""Archives of small real environments, run where the original Python cannot be seen."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import skein

from support.environments import add_this_package, make_venv, run_hidden, site_packages, write_files
from yarn_bootstrap import storage
from yarn_bootstrap.cli.main import main
from yarn_bootstrap.packaging.pack import MARKER
from yarn_bootstrap.waiting import wait_for

PROBE = """
import bz2, ctypes, hashlib, importlib.metadata, importlib.resources, json, lzma, sqlite3, ssl, subprocess, sys, zlib
import flat, flat_module, nested, installed, yarn_bootstrap.errors
child = subprocess.run([sys.executable, "-c", "import ssl, flat; print(flat.NAME)"], env={}, capture_output=True)
print(json.dumps({
    "values": [flat.NAME, flat_module.NAME, installed.NAME, child.stdout.decode().strip()],
    "data": (importlib.resources.files(nested) / "table.csv").read_text(),
    "versions": [importlib.metadata.version(name) for name in ("flat", "nested")],
    "path": sys.path[1:],
}))
"""
SETUP = "from setuptools import setup\nsetup(name={!r}, version={!r}, {})\n"


def pack(python, *args, **options):
    return subprocess.run([python, "-m", "yarn_bootstrap", "pack", *args], capture_output=True, text=True, **options)


def furnish(root, prefix):
    """Install one package, and two editable ones: setuptools reaches one by an import hook and one by a path."""
    flat = "packages=['flat'], py_modules=['flat_module'], entry_points={'console_scripts': ['greet=flat:greet']}"
    nested = "packages=['nested'], package_dir={'': 'src'}"
    sources = {
        "flat/pyproject.toml": "",
        "flat/setup.py": SETUP.format("flat", "1.5", flat),
        "flat/flat/__init__.py": "NAME = 'flat'\ndef greet(): print('hello')\n",
        "flat/flat_module.py": "NAME = 'module'",
        "nested/pyproject.toml": "",
        "nested/setup.py": SETUP.format("nested", "2.5", nested),
        "nested/src/nested/__init__.py": "",
        "nested/src/nested/table.csv": "1,2",
        "nested/src/nested/.env": "SECRET=1",
    }
    write_files(root / "projects", sources)
    options = [
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--use-pep517",
        "--prefix",
        root / "staged",
    ]
    projects = ["-e", root / "projects/flat", "-e", root / "projects/nested"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *projects], check=True)
    shutil.copytree(root / "staged", prefix, dirs_exist_ok=True)
    tool = {"ziglang/__init__.py": "", "ziglang-1.dist-info/RECORD": "ziglang/__init__.py,,\n"}
    write_files(site_packages(prefix), {"installed.py": "NAME = 'installed'", **tool})
    add_this_package(prefix)


def check_archive(archive, root, base):
    """Unpack it as YARN does, behind a link, and run it read-only with everything that it came from hidden."""
    unpacked, container = root.parent / f"{root.name} cache", root.parent / f"{root.name}-container"
    unpacked.mkdir()
    container.mkdir()
    subprocess.run(["tar", "-xzf", archive, "-C", unpacked], check=True)
    (container / "environment").symlink_to(unpacked)
    hidden = [root, base, Path(__file__).parents[3], *Path("/usr/lib").glob("python3*")]

    def run(*command):
        return run_hidden(command, hidden=[path for path in hidden if path], read_only=unpacked, cwd=container)

    seen = json.loads(run("environment/bin/python", "-c", PROBE))
    assert seen["values"] == ["flat", "module", "installed", "flat"]
    assert (seen["data"], seen["versions"]) == ("1,2", ["1.5", "2.5"])
    assert all(entry.startswith(str(unpacked)) for entry in seen["path"])
    assert run("environment/bin/greet") == "hello\n"
    assert [path for path in unpacked.rglob("*") if not path.exists()] == []


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    python = make_venv(root / "venv")
    furnish(root, root / "venv")
    (root / "yarn-app").mkdir()
    done = pack(python, "--json", cwd=root)
    assert done.returncode == 0, done.stderr
    return root, python, done


def test_a_venv_runs_where_its_python_and_its_editable_sources_are_absent(packed):
    root, _, done = packed
    archive = root / "yarn-app/environment.tar.gz"
    assert json.loads(done.stdout) == {"archive": str(archive), "bytes": archive.stat().st_size}
    assert "packing: 100%" in done.stderr
    check_archive(archive, root, sys.base_prefix if sys.base_prefix != "/usr" else None)


def test_the_archive_has_bytecode_and_no_clutter(packed):
    with tarfile.open(packed[0] / "yarn-app/environment.tar.gz") as tar:
        names = tar.getnames()
        bytecode = next(name for name in names if "/__pycache__/installed." in name)
        assert tar.extractfile(bytecode).read(8)[4:] == b"\1\0\0\0"  # an unchecked hash
    unwanted = ("ziglang", "/.env", "/test/", "__editable__", "direct_url.json", "bin/activate", "pyvenv.cfg")
    assert [name for name in names if any(word in name for word in unwanted)] == []


def test_an_interrupted_repack_keeps_the_earlier_archive(packed):
    root, python, _ = packed
    folder = root / "yarn-app"
    before = (folder / "environment.tar.gz").stat()
    with subprocess.Popen([python, "-m", "yarn_bootstrap", "pack"], cwd=folder, stderr=subprocess.PIPE) as process:
        wait_for("packing to begin", lambda: any(path.stat().st_size for path in folder.glob(".*")), 60)
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)
    assert process.returncode == 130
    assert [path.name for path in folder.iterdir()] == ["environment.tar.gz"]
    assert (folder / "environment.tar.gz").stat().st_mtime_ns == before.st_mtime_ns


def test_only_our_own_archive_is_replaced_unasked(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("yarn_bootstrap.packaging.pack.environment_files", lambda editables: {MARKER: b""})
    dest = tmp_path / "mine.tar.gz"
    with tarfile.open(dest, "w:gz") as tar:
        tar.add(__file__)
    for content in (dest.read_bytes(), b"notes", b""):
        dest.write_bytes(content)
        assert main(["pack", str(dest)]) == 2
        assert "--force" in capsys.readouterr().err
        assert dest.read_bytes() == content
    assert main(["pack", str(dest), "--force"]) == 0
    first = dest.stat().st_ino
    assert main(["pack", str(dest)]) == 0
    assert dest.stat().st_ino != first


@pytest.mark.parametrize(("dest", "reason"), [("e.zip", ".tar.gz"), ("hdfs:///e.tar.gz", "local"), ("", "local")])
def test_a_wrong_destination_is_refused(dest, reason, capsys):
    assert main(["pack", dest]) == 2
    assert reason in capsys.readouterr().err


def test_a_library_that_the_node_lacks_comes_from_the_archive(packed, tmp_path):
    subprocess.run(["tar", "-xzf", packed[0] / "yarn-app/environment.tar.gz", "-C", tmp_path], check=True)
    write_files(tmp_path, {"lib/spare/libabsent.so.1/libabsent.so.1": "", "lib/spare/libc.so.6/libc.so.6": "not this"})
    script = "import os; print(os.environ['LD_LIBRARY_PATH'])"
    folders = subprocess.check_output([tmp_path / "bin/python", "-c", script], env={}, text=True).strip().split(":")
    assert [Path(folder).name for folder in folders if "/spare/" in folder] == ["libabsent.so.1"]


@pytest.mark.slow
def test_the_systems_python(tmp_path):
    python = make_venv(tmp_path / "venv", "/usr/bin/python3")
    furnish(tmp_path, tmp_path / "venv")
    pack(python, tmp_path, check=True)
    check_archive(tmp_path / "environment.tar.gz", tmp_path, None)


@pytest.mark.slow
@pytest.mark.parametrize("venv_on_top", [False, True])
def test_a_conda_environment(tmp_path, venv_on_top):
    prefix, version = tmp_path / "conda", "python={}.{}".format(*sys.version_info)
    subprocess.run(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", version], check=True)
    if venv_on_top:
        prefix = make_venv(tmp_path / "venv", prefix / "bin/python").parents[1]
    furnish(tmp_path, prefix)
    pack(prefix / "bin/python", tmp_path, check=True)
    check_archive(tmp_path / "environment.tar.gz", tmp_path, None)


@pytest.mark.slow
def test_yarn_localises_the_archive(packed, hadoop, hdfs_dir):
    storage.upload(str(packed[0] / "yarn-app/environment.tar.gz"), f"{hdfs_dir}/e.tar.gz")
    files = {"environment": f"{hdfs_dir}/e.tar.gz"}
    spec = skein.ApplicationSpec(master=skein.Master(script="environment/bin/greet", files=files))
    with skein.Client(log=os.devnull) as client:
        app = client.submit(spec)
        wait_for("the application", lambda: client.application_report(app).final_status != "UNDEFINED", 240, 1)
    assert "\nhello\n" in hadoop.logs(app)
