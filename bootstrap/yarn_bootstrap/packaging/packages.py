"""Finds the packages in a user's folders and editable installs."""

import ast
import json
import logging
import os
import re
import site
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from yarn_bootstrap.packaging.archive import Member, walk

PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
NOT_A_PROJECTS_CODE = {"benchmarks", "build", "conftest", "dist", "doc", "docs", "examples", "noxfile", "setup"}
NOT_A_PROJECTS_CODE |= {"test", "tests"}
INSTALLERS_NOTES = ("RECORD", "direct_url.json", "uv_build.json", "uv_cache.json")

Packages = list[tuple[str, Path]]  # each file or folder, with its place under a sys.path entry


def is_clutter(path: Path) -> bool:
    """Hidden files, version control and environments, none of which travel with code."""
    return (
        path.name.startswith(".")
        or path.name in ("CVS", "__pycache__", "node_modules")
        or (path / "pyvenv.cfg").exists()
        or (path / "conda-meta").exists()
    )


def files_of(place: str, path: Path) -> Iterator[tuple[str, Member]]:
    """The files of one entry of `Packages`."""
    if not path.is_dir():
        yield place, path.resolve()
        return
    metadata = path.suffix == ".dist-info"
    for name, member in walk(path, lambda name, at: name in INSTALLERS_NOTES if metadata else is_clutter(Path(at))):
        yield f"{place}/{name}", member


def is_importable(path: Path) -> bool:
    if not path.is_dir():
        return path.suffix in (".py", ".so") and path.exists()
    return path.name.isidentifier() and any(name.endswith((".py", ".so")) for name, _ in files_of("", path))


def importable_in(folder: Path) -> Packages:
    """The modules and packages of a sys.path entry. A project's tests and build scripts are not among them."""
    project = any((folder / name).exists() for name in PROJECT_FILES)
    paths = [path for path in sorted(folder.iterdir()) if not (project and path.stem in NOT_A_PROJECTS_CODE)]
    return [(p.name, p) for p in paths if not is_clutter(p) and (p.suffix == ".egg-info" or is_importable(p))]


def site_folders() -> list[Path]:
    """Where this Python's packages are installed, in the order of their precedence."""
    standard = site.getsitepackages()
    entries = [entry for entry in sys.path if entry in standard or entry.endswith(("/site-packages", "/dist-packages"))]
    return list(dict.fromkeys(Path(entry).resolve() for entry in entries if Path(entry).is_dir()))


@dataclass
class Editables:
    packages: Packages = field(default_factory=list)
    traces: set[Path] = field(default_factory=set)  # what in site-packages describes them or points at them
    unknown: list[str] = field(default_factory=list)  # installs whose files cannot be found

    def warn_of_unknown(self) -> None:
        for name in self.unknown:
            logging.warning("cannot find the files of the editable install %s; to ship it, install it without -e", name)


def find_editables() -> Editables:
    """This Python's editable installs, and any other folder that a .pth file puts on its path."""
    found = Editables()
    for folder in site_folders():
        for origin in sorted(folder.glob("*.dist-info/direct_url.json")):
            if json.loads(origin.read_bytes()).get("dir_info", {}).get("editable"):
                _add_install(found, origin.parent)
        for pth in sorted(set(folder.glob("*.pth")) - found.traces):
            found.packages += _reached_by(pth)
        found.traces.update(folder.glob("*.egg-link"))
    return found


def installed_files(dist_info: Path) -> list[str]:
    """What an install wrote, relative to its site-packages."""
    record = dist_info / "RECORD"
    return [line.rsplit(",", 2)[0].strip('"') for line in record.read_text().splitlines()] if record.exists() else []


def _add_install(found: Editables, dist_info: Path) -> None:
    packages: Packages = []
    for name in installed_files(dist_info):
        path = dist_info.parent / name
        if "/" in name or not path.exists():
            continue
        if path.suffix == ".pth":
            packages += _reached_by(path)
            found.traces.add(path)
        elif path.suffix == ".py" and name.startswith("_"):
            packages += _mapped_by(path)
            found.traces.add(path)
    found.traces.add(dist_info)
    if packages:
        found.packages += [*packages, (dist_info.name, dist_info)]
    else:
        found.unknown.append(dist_info.stem)


def pth_folder(pth: Path, line: str) -> Path | None:
    """The folder that a line of a .pth file names. None for a comment or an import."""
    return None if re.match(r"#|import\s|\s*$", line) else (pth.parent / line.rstrip()).resolve()


def _reached_by(pth: Path) -> Packages:
    folders = [pth_folder(pth, line) for line in os.fsdecode(pth.read_bytes()).splitlines()]
    outside = [f for f in folders if f and f.is_dir() and not any(map(f.is_relative_to, site_folders()))]
    return [package for folder in outside for package in importable_in(folder)]


def _mapped_by(finder: Path) -> Packages:
    """Read the import hook of setuptools (`MAPPING = {module: path}`) or of `editables` (`map_module(...)`)."""
    mapping: dict[str, str] = {}
    for node in ast.parse(finder.read_bytes()).body:
        match node:
            case ast.Assign([ast.Name("MAPPING")], table) | ast.AnnAssign(ast.Name("MAPPING"), _, ast.Dict() as table):
                mapping |= ast.literal_eval(table)
            case ast.Expr(ast.Call(ast.Attribute(_, "map_module"), [ast.Constant(str(name)), ast.Constant(str(at))])):
                mapping[name] = at.removesuffix("/__init__.py")
    packages = []
    for module, location in mapping.items():
        path = Path(location) if Path(location).exists() else Path(f"{location}.py")
        if path.exists():
            packages.append((module.replace(".", "/") + ("" if path.is_dir() else "".join(path.suffixes)), path))
    return packages
