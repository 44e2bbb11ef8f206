"""Packs the running Python and its packages into one archive that needs nothing of the original."""

import os
import posixpath
import re
import tarfile
import zlib
from importlib.metadata import PathDistribution
from pathlib import Path

from yarn_bootstrap import scratch
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.packaging import archive, packages
from yarn_bootstrap.packaging.archive import Link, Members
from yarn_bootstrap.packaging.interpreter import SITE_PACKAGES, interpreter_files, matcher
from yarn_bootstrap.progress import Progress

ARCHIVE_NAME = "environment.tar.gz"
MARKER = ".packed-by-yarn-bootstrap"  # the first member
TOOLS = {"mypy", "pip", "ruff", "ziglang"}  # left out, unless another package requires them
# Elsewhere, a folder with such a name may well be imported.
UNUSED = matcher(
    "tensorflow/include",
    "tensorflow/xla_aot_runtime_src",
    "pyarrow/include",
    *(f"{package}/tests" for package in ("h5py", "pandas", "pyarrow", "numpy/[a-z]*")),
)


def default_destination() -> Path:
    """Where the specs in yarn-app/ look for the archive, from that folder or the one above it."""
    return Path("yarn-app" if Path("yarn-app").is_dir() else ".", ARCHIVE_NAME)


def pack(dest: Path, force: bool = False) -> None:
    """Write the running environment, editable installs included, whole or not at all.

    An archive that this function wrote is replaced. Any other file is replaced only with `force`.
    """
    if not dest.name.endswith((".tar.gz", ".tgz")):
        raise UsageError(f"{dest} must end in .tar.gz: YARN goes by the name, and a .zip would lose links and modes")
    if dest.is_dir():
        raise UsageError(f"{dest} is a folder")
    if os.path.lexists(dest) and not force and not is_packed_by_us(dest):
        raise UsageError(f"{dest} exists, and `pack` did not write it\n  To replace it, add --force")
    members = environment_files(editables=True)
    dest.parent.mkdir(parents=True, exist_ok=True)
    with scratch.folder(dest.parent, ".packing-") as folder:
        write_environment(members, folder / dest.name)
        (folder / dest.name).replace(dest)


def write_environment(members: Members, path: Path) -> None:
    with Progress("packing", sum(map(archive.size_of, members.values()))) as progress, path.open("xb") as file:
        archive.write(members, file, progress)


def is_packed_by_us(path: Path) -> bool:
    try:
        with tarfile.open(path, "r:gz") as tar:
            return getattr(tar.next(), "name", None) == MARKER
    except (tarfile.TarError, EOFError, zlib.error, FileNotFoundError):
        return False


def environment_files(editables: bool) -> Members:
    members: Members = {MARKER: b"Run it as bin/python, from any folder.\n", **interpreter_files()}
    found, installed = packages.find_editables(), dict[str, archive.Member]()
    for folder in packages.site_folders():
        left_out = {path.name for path in found.traces if path.parent == folder}
        for tool in _unused_tools(folder):
            written = packages.installed_files(tool)
            left_out |= {tool.name, *(name.partition("/")[0] for name in written)}
            for script in (name for name in written if name.startswith("../")):
                members.pop(f"bin/{posixpath.basename(script)}", None)
        installed = _site_files(folder, left_out, installed) | installed
    if editables:
        found.warn_of_unknown()
        for place, path in found.packages:
            if f"{place}/__init__.py" not in installed:  # as on sys.path, where a .pth file's folder comes later
                installed = dict(packages.files_of(place, path)) | installed
    members.update((f"{SITE_PACKAGES}/{name}", member) for name, member in installed.items())
    members.setdefault(f"{SITE_PACKAGES}/README.txt", b"")  # so that the folder exists
    _drop_broken_links(members)
    return members


def _site_files(folder: Path, left_out: set[str], earlier: Members) -> Members:
    """The files of one site-packages, less the packages that `earlier` ones hide."""
    projects = {_project(name) for name in earlier if name.endswith(".dist-info/METADATA")}

    def skip(name: str, _: str) -> bool:
        hidden = f"{name}/__init__.py" in earlier or (name.endswith(".dist-info") and _project(name) in projects)
        return hidden or name in left_out or bool(UNUSED.match(name))

    files = dict(archive.walk(folder, skip))
    files.update((pth.name, _portable_pth(pth)) for pth in folder.glob("*.pth") if pth.name in files)
    return files


def _portable_pth(pth: Path) -> bytes:
    """The file with no path that leads out of site-packages. Such folders travel as editable installs."""
    lines = []
    for line in os.fsdecode(pth.read_bytes()).splitlines():
        folder = packages.pth_folder(pth, line)
        if folder is None or folder.is_relative_to(pth.parent):
            lines.append(f"{folder.relative_to(pth.parent) if folder else line}\n")
    return os.fsencode("".join(lines))


def _project(text: str) -> str:
    return re.split(r"[^\w.]", text)[0].lower()


def _unused_tools(folder: Path) -> list[Path]:
    installs = list(folder.glob("*.dist-info"))
    unused = TOOLS & {_project(path.name) for path in installs}
    for path in installs:
        if unused and _project(path.name) not in TOOLS:
            metadata = PathDistribution(path).read_text("METADATA") or ""
            unused -= set(re.findall(r"^requires-dist: *([\w.-]+)(?!.*extra *==)", metadata.lower(), re.MULTILINE))
    return [path for path in installs if _project(path.name) in unused]


def _drop_broken_links(members: Members) -> None:
    """Remove the links to what was left out."""
    folders = set()
    for name in members:
        while (name := posixpath.dirname(name)) and name not in folders:
            folders.add(name)
    for name, member in list(members.items()):
        if isinstance(member, Link):
            target = posixpath.normpath(posixpath.join(posixpath.dirname(name), member.target))
            if target not in members and target not in folders:
                del members[name]
