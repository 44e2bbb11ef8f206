"""Ships a job's own code apart from its environment, so that an edit costs only a small upload."""

import filecmp
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from yarn_bootstrap import scratch, storage
from yarn_bootstrap.errors import BootstrapError, UsageError
from yarn_bootstrap.packaging import archive, packages
from yarn_bootstrap.packaging.archive import Member, Members
from yarn_bootstrap.packaging.packages import Packages
from yarn_bootstrap.packaging.upload import upload_once

MAX_BYTES = 256 << 20
MAX_FILES = 10_000
TOO_MUCH = (
    f"code is limited to {MAX_BYTES >> 20} MiB and {MAX_FILES:,} files, and {{}} goes past that\n"
    "  Keep data on HDFS, and install large packages into the environment (without -e)"
)


def prepare_code(
    job_file: Path | None, code: Sequence[str], editables: bool, cache_uri: str, dry_run: bool
) -> str | None:
    """The URI of an archive to localise as `code`, or None if there is nothing to ship. A dry run uploads nothing.

    Its `job/` holds `job_file` and the Python files beside it. Its `lib/`, for PYTHONPATH, holds the packages of
    `code` and, with `editables`, those editable installs that `code` does not replace.
    """
    with scratch.folder() as unpacked:
        chosen = [package for entry in code for package in _packages_of(entry, unpacked)]
        if editables:
            found = packages.find_editables()
            found.warn_of_unknown()
            replaced = {_import_name(place) for place, path in chosen if not _is_namespace(path)}
            chosen += [(place, path) for place, path in found.packages if _import_name(place) not in replaced]
        places = [(f"lib/{place}", path) for place, path in chosen] + (_job_files(job_file) if job_file else [])
        members = _collect(places, unpacked)
        if not members:
            return None
        digest = archive.digest(members)

        def build(folder: Path) -> Path:
            with (folder / "code.tar.gz").open("wb") as file:
                archive.write(members, file)
            if archive.digest(members) != digest:
                raise BootstrapError("the job's code changed while it was being packed; submit again")
            return folder / "code.tar.gz"

        uri = storage.join(cache_uri, f"code-{digest}.tar.gz")
        if not dry_run:
            upload_once(uri, build)
        return uri


def digest_of(job_file: Path | None, with_siblings: bool, code: Sequence[str]) -> str:
    """A hash of a job's own code, which is the same for a local run and for one on YARN."""
    with scratch.folder() as unpacked:
        places = [(f"lib/{place}", path) for entry in code for place, path in _packages_of(entry, unpacked)]
        if job_file and job_file.is_file():
            places += _job_files(job_file) if with_siblings else [(f"job/{job_file.name}", job_file)]
        return archive.digest(_collect(places, unpacked))


def local_paths(code: Sequence[str], temporary: Path) -> list[str]:
    """The sys.path entries that give a local run the packages of `code`. They last as long as `temporary`."""
    temporary = temporary.resolve()
    temporary.mkdir(parents=True, exist_ok=True)
    unpacked = Path(tempfile.mkdtemp(prefix="code-", dir=temporary))
    entries = [_packages_of(entry, unpacked) for entry in code]
    _collect([package for entry in entries for package in entry], unpacked)  # refuses what a submission would
    for number, entry in enumerate(entries):
        (unpacked / str(number)).mkdir()
        for place, path in entry:
            (unpacked / str(number) / place).symlink_to(path)
    return [str(unpacked / str(number)) for number in range(len(entries))]


def _job_files(job_file: Path) -> Packages:
    if not job_file.is_file():
        raise UsageError(f"there is no job file {job_file}")
    beside = [path for path in sorted(job_file.resolve().parent.glob("[!.]*.py")) if path.is_file()]
    return list(({f"job/{path.name}": path for path in beside} | {f"job/{job_file.name}": job_file}).items())


def _packages_of(entry: str, unpacked: Path) -> Packages:
    path = Path(entry).expanduser().resolve()
    if entry and path.is_file() and path.suffix == ".whl":
        return [(child.name, child) for child in sorted(_unpack(path, unpacked).iterdir())]
    if not entry or not path.is_dir():
        problem = "is neither a folder nor a wheel" if path.exists() else "does not exist"
        raise UsageError(f"--code {entry!r} {problem}")
    if (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        raise UsageError(f"--code {entry} is an environment; to ship that, run yarn-bootstrap from it")
    if (path / "__init__.py").exists():
        name = next((n for n in (Path(entry).name, path.name) if n.isidentifier()), None)
        if name is None:
            raise UsageError(f"--code {entry} is a package, but Python cannot import the name {path.name!r}")
        return [(name, path)]
    if (path / "src").is_dir() and not (path / "src/__init__.py").exists() and packages.is_importable(path / "src"):
        path = path / "src"
    found = packages.importable_in(path)
    if not found:
        raise UsageError(f"--code {entry} holds no Python module or package")
    if any((path / name).exists() for name in packages.PROJECT_FILES):
        return found
    return [
        (child.name, child) for child in sorted(path.iterdir()) if child.exists() and not packages.is_clutter(child)
    ]


def _unpack(wheel: Path, unpacked: Path) -> Path:
    folder = Path(tempfile.mkdtemp(dir=unpacked), wheel.name)
    try:
        with zipfile.ZipFile(wheel) as zipped:
            files = [info for info in zipped.infolist() if not info.is_dir()]
            if len(files) > MAX_FILES or sum(info.file_size for info in files) > MAX_BYTES:
                raise UsageError(TOO_MUCH.format(wheel))
            for info in files:
                top, _, rest = info.filename.partition("/")
                if top.endswith(".data"):
                    scheme, _, info.filename = rest.partition("/")
                    if scheme not in ("purelib", "platlib"):
                        continue
                Path(zipped.extract(info, folder)).chmod(0o755 if info.external_attr >> 16 & 0o100 else 0o644)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"--code {wheel} is not a readable wheel: {error}") from None
    if not any(folder.glob("*.dist-info")):
        raise UsageError(f"--code {wheel} is not a wheel: it has no .dist-info folder")
    return folder


def _is_namespace(path: Path) -> bool:
    return path.is_dir() and path.suffix != ".dist-info" and not (path / "__init__.py").exists()


def _import_name(place: str) -> str:
    return place.split("-")[0] + ".dist-info" if place.endswith(".dist-info") else place.removesuffix(".py")


def _collect(places: Packages, unpacked: Path) -> Members:
    """Everything's files. Folders with no __init__.py may be shared; nothing else may come from two places."""
    members: Members = {}
    owners: dict[str, Path] = {}
    size = 0

    def clash(name: str, *sources: Member) -> UsageError:
        shown = [
            Path(*source.relative_to(unpacked).parts[1:]) if source.is_relative_to(unpacked) else source
            for source in sources
            if isinstance(source, Path)
        ]
        return UsageError(f"{name.removeprefix('lib/')} would come from both {' and '.join(map(str, shown))}")

    for place, path in places:
        owner = owners.setdefault(_import_name(place), path)
        if not owner.samefile(path) and path.is_dir() | owner.is_dir() and not all(map(_is_namespace, (owner, path))):
            raise clash(place, owner, path)
        for name, member in _files(place, path, unpacked):
            if name not in members:
                members[name] = member
                size += archive.size_of(member)
                if size > MAX_BYTES or len(members) > MAX_FILES:
                    raise UsageError(TOO_MUCH.format(member if isinstance(member, Path) else path))
            elif not _same(members[name], member):
                raise clash(name, members[name], member)
    return members


def _files(place: str, path: Path, unpacked: Path) -> Iterator[tuple[str, Member]]:
    if path.is_relative_to(unpacked) and path.is_dir():  # a wheel has no clutter, and may keep libraries in .libs
        return ((f"{place}/{name}", member) for name, member in archive.walk(path, lambda *_: False))
    return packages.files_of(place, path)


def _same(a: Member, b: Member) -> bool:
    return a == b or (isinstance(a, Path) and isinstance(b, Path) and filecmp.cmp(a, b, shallow=False))
