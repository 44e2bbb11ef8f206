"""What travels in the code archive, and that a local run sees the same packages."""

import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.environments import write_files
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.packaging import code
from yarn_bootstrap.packaging.code import local_paths, prepare_code

PACKAGE = {"pkg/__init__.py": "", "pkg/data/table.csv": "1,2"}


@pytest.fixture
def ship(tmp_path):
    def ship(*entries, job=None, editables=False):
        uri = prepare_code(job, [str(entry) for entry in entries], editables, str(tmp_path / "cache"), dry_run=False)
        with tarfile.open(uri) as tar:
            return {m.name: tar.extractfile(m).read() for m in tar if not m.name.endswith(".pyc")}

    return ship


def write_wheel(path, files):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, text in files.items():
            wheel.writestr(name, text)
    return path


def test_a_wheel_is_laid_out_as_if_installed(tmp_path, ship):
    files = {"pkg/.libs/a.so": "", "pkg-1.dist-info/METADATA": "Name: pkg\nVersion: 1"}
    data = {"pkg-1.data/purelib/extra.py": "", "pkg-1.data/scripts/tool": ""}
    wheel = write_wheel(tmp_path / "pkg-1-py3-none-any.whl", PACKAGE | files | data)
    assert set(ship(wheel)) == {f"lib/{name}" for name in [*PACKAGE, *files, "extra.py"]}
    env = {"PYTHONPATH": ":".join(local_paths([str(wheel)], tmp_path / "scratch"))}
    script = "import pkg, extra, importlib.metadata as m; print(m.version('pkg'))"
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"1\n"


CLUTTER = {"pkg/.git/HEAD": "", "pkg/.env": "", "pkg/env/pyvenv.cfg": "", "pkg/__pycache__/old.pyc": ""}


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An empty site-packages, in place of this Python's."""
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.setattr("yarn_bootstrap.packaging.packages.site_folders", lambda: [folder])
    return folder


def install_editable(site, name, files):
    info = f"{name}-1.0.dist-info"
    write_files(site, files | {f"{info}/RECORD": "".join(f"{file},,\n" for file in files), f"{info}/METADATA": name})
    write_files(site, {f"{info}/direct_url.json": '{"dir_info": {"editable": true}}'})


@pytest.mark.parametrize(
    ("package_in", "extra", "entry"),
    [
        (".", {"neighbour.py": ""}, "pkg"),
        (".", {".venv/pyvenv.cfg": ""}, "."),
        (".", {"setup.py": "", "tests/test_a.py": "", "data/big.csv": "", "README.md": ""}, "."),
        ("src", {"pyproject.toml": "", "tests/test_a.py": ""}, "."),
    ],
    ids=["package", "folder", "flat project", "src project"],
)
def test_each_layout_gives_the_package_and_its_data_and_no_more(tmp_path, ship, package_in, extra, entry):
    project = write_files(tmp_path / "my project", extra)
    write_files(project / package_in, PACKAGE | CLUTTER)
    assert ship(project / entry) == {"lib/pkg/__init__.py": b"", "lib/pkg/data/table.csv": b"1,2"}
    [path] = local_paths([str(project / entry)], tmp_path / "scratch")
    assert [child.name for child in Path(path).iterdir()] == ["pkg"]
    assert Path(path, "pkg/data/table.csv").read_text() == "1,2"


def test_a_job_takes_the_python_files_beside_it(tmp_path, ship):
    folder = write_files(tmp_path / "job", {"train.py": "1", "model.py": "2", "broken.py": "(", "data.csv": ""})
    assert ship(job=folder / "train.py") == {"job/train.py": b"1", "job/model.py": b"2", "job/broken.py": b"("}


def test_links_that_lead_out_are_followed_and_loops_end(tmp_path, ship):
    folder = write_files(tmp_path / "code", PACKAGE | {"outside/words.txt": "far"})
    for name, target in {"shared": "../outside", "loop": "..", "broken": "absent", "self": "self"}.items():
        (folder / "pkg" / name).symlink_to(target)
    assert set(ship(folder / "pkg")) == {f"lib/{name}" for name in [*PACKAGE, "pkg/shared/words.txt"]}


def test_editable_installs_travel_with_their_metadata_and_code_replaces_them(tmp_path, ship, site, caplog):
    source = write_files(tmp_path / "source", PACKAGE | {"pkg/built.so": "ELF"})
    mapped = write_files(tmp_path / "mapped", {"one.py": "", "other.py": ""})
    install_editable(site, "pkg", {"pkg.pth": str(source)})
    install_editable(site, "one", {"one.pth": "import _one", "_one.py": f"F.map_module('one', '{mapped}/one.py')"})
    install_editable(site, "opaque", {"opaque.pth": "import _opaque", "_opaque.py": "install()"})
    rest = {"lib/one.py", "lib/one-1.0.dist-info/METADATA", "lib/pkg-1.0.dist-info/METADATA"}
    assert set(ship(editables=True)) == {"lib/pkg/built.so", *(f"lib/{name}" for name in PACKAGE), *rest}
    assert "editable install opaque-1.0" in caplog.text

    newer = write_files(tmp_path / "newer", {"pkg/__init__.py": "new"})
    shipped = ship(newer, editables=True)
    assert set(shipped) == {"lib/pkg/__init__.py", *rest} and shipped["lib/pkg/__init__.py"] == b"new"


@pytest.mark.parametrize(
    ("first", "second"),
    [("pkg/__init__.py", "pkg/__init__.py"), ("pkg.py", "pkg.py"), ("pkg.py", "pkg/a.py"), ("pkg/a.py", "pkg/a.py")],
)
def test_a_clash_names_both_sources(tmp_path, ship, first, second):
    folders = [write_files(tmp_path / "one", {first: "1"}), write_files(tmp_path / "two", {second: "2"})]
    with pytest.raises(UsageError, match=r"both .*/one/pkg.* and .*/two/pkg"):
        ship(*folders)
    with pytest.raises(UsageError, match="both"):
        local_paths([str(folder) for folder in folders], tmp_path / "scratch")


def test_a_namespace_package_and_a_repeated_folder_are_no_clash(tmp_path, ship):
    one, two = write_files(tmp_path / "one", {"org/a.py": ""}), write_files(tmp_path / "two", {"org/b.py": ""})
    assert set(ship(one, two, one)) == {"lib/org/a.py", "lib/org/b.py"}


def test_too_much_is_refused(tmp_path, ship, monkeypatch):
    folder = write_files(tmp_path / "code", PACKAGE)
    with (folder / "pkg/weights.bin").open("wb") as file:
        file.truncate(code.MAX_BYTES)
    with pytest.raises(UsageError, match=r"256 MiB .*weights\.bin"):
        ship(folder)
    monkeypatch.setattr(code, "MAX_FILES", 1)
    with pytest.raises(UsageError, match=r"table\.csv goes past"):
        ship(folder)
    with pytest.raises(UsageError, match=r"a\.whl goes past"):
        ship(write_wheel(tmp_path / "a.whl", PACKAGE))
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ("absent", "does not exist"),
        ("data/a.csv", "neither a folder nor a wheel"),
        ("data", "no Python module"),
        ("venv", "is an environment"),
        ("my-pkg", "cannot import the name"),
        ("torn.whl", "not a readable wheel"),
    ],
)
def test_wrong_code_is_refused(tmp_path, ship, entry, reason):
    write_files(tmp_path, {"data/a.csv": "", "venv/pyvenv.cfg": "", "my-pkg/__init__.py": "", "torn.whl": "PK"})
    with pytest.raises(UsageError, match=reason):
        ship(tmp_path / entry)
