"""Hadoop's site files, read as Hadoop reads them: with XInclude, entities, `<final>` and `${variables}`."""

import getpass
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from yarn_bootstrap.errors import UsageError

SITE_FILES = ("core-site.xml", "hdfs-site.xml", "yarn-site.xml")
KEY_PROVIDERS = ("hadoop.security.key.provider.path", "dfs.encryption.key.provider.uri")
FAILOVER_PROVIDER = "org.apache.hadoop.hdfs.server.namenode.ha.ConfiguredFailoverProxyProvider"
_XINCLUDE = "{http://www.w3.org/2001/XInclude}"
_VARIABLE = re.compile(r"\$\{([^${}\s]+)\}")
_ENVIRONMENT = re.compile(r"env\.(\w+)(?:(:?-)(.*))?")
_ENTITY = re.compile(rb"""<!ENTITY\s+([\w.-]+)\s+SYSTEM\s+["']([^"']+)["']\s*>""")
_MAX_DEPTH = 20  # Hadoop's own limit on variables inside variables
_MAX_VALUE = 1 << 20


def folder() -> Path | None:
    """Where the site files are, if anywhere. A container is given its NodeManager's folder, which may be private."""
    named, client, home = map(os.environ.get, ("HADOOP_CONF_DIR", "HADOOP_CLIENT_CONF_DIR", "HADOOP_HOME"))
    usual = [Path(path) for path in (client, home and f"{home}/etc/hadoop", "/etc/hadoop/conf") if path]
    if "CONTAINER_ID" in os.environ:
        tried = [Path(named), *usual] if named else usual
        return next((path for path in tried if os.access(path / SITE_FILES[0], os.R_OK)), None)
    return Path(named) if named else next((path for path in usual if path.is_dir()), None)


def find_java() -> Path:
    """JAVA_HOME's `java`, or else the first on PATH."""
    home = os.environ.get("JAVA_HOME")
    if found := shutil.which("java", path=None if home is None else f"{home}/bin"):
        return Path(found).resolve()
    problem = "there is no `java` on PATH" if home is None else f"JAVA_HOME is {home!r}, which has no bin/java"
    raise UsageError(
        f"Hadoop needs Java, and {problem}.\n  Set JAVA_HOME to the Java that Hadoop uses here (hadoop-env.sh often"
        " names it), or install one: apt install openjdk-17-jre-headless"
    )


def origin() -> str:
    """Where the settings came from, for the end of an error message."""
    found = folder()
    return f"in {found}" if found else "(no Hadoop configuration was found)"


def load(files: Sequence[str] = SITE_FILES[:2], leave_out: Callable[[str], object] | None = None) -> dict[str, str]:
    """The settings in `files`, later ones winning. A file that is absent counts as empty."""
    found = folder()
    if found and os.path.lexists(found) and not os.access(found, os.X_OK):
        raise UsageError(
            f"cannot read Hadoop's configuration folder {found}.\n  Set HADOOP_CONF_DIR to one that you can."
        )
    return load_files([found / file for file in files if (found / file).exists()] if found else [], leave_out)


def load_files(paths: Sequence[Path], leave_out: Callable[[str], object] | None = None) -> dict[str, str]:
    settings: dict[str, str] = {}
    final: set[str] = set()
    for path in paths:
        for key, value, is_final in _properties(_parse(path), path, 0):
            if key not in final and not (leave_out and leave_out(key)):
                settings[key] = value
            if is_final:
                final.add(key)
    return {key: _expand(value, settings) for key, value in settings.items() if value}


def default_fs() -> str:
    settings = load()
    value = settings.get("fs.defaultFS") or settings.get("fs.default.name") or "file:///"
    return value if "/" in value else f"hdfs://{value}"  # Hadoop still accepts a bare host:port


def mount_table(authority: str, settings: Mapping[str, str]) -> str:
    """The name of the table behind viewfs://AUTHORITY, which may be empty."""
    return authority or settings.get("fs.viewfs.mounttable.default.name.key", "default")


def umask(settings: dict[str, str]) -> int:
    """Hadoop takes it in octal, or as the permissions to leave, like u=rwx,g=rx,o=."""
    text = settings.get("fs.permissions.umask-mode", "022").replace(" ", "")
    if re.fullmatch(r"[0-7]{1,4}", text):
        return int(text, 8) & 0o777
    if not re.fullmatch(r"([ugoa]*[=+-][rwx]*,?)+", text):
        raise UsageError(f"fs.permissions.umask-mode is {text!r} {origin()}, and not like 027 or u=rwx,g=rx,o=")
    allowed = 0
    for who, sign, what in re.findall(r"([ugoa]*)([=+-])([rwx]*)", text):
        places = sum(
            place for letter, place in zip("ugo", (64, 8, 1), strict=True) if letter in who or who in ("", "a")
        )
        bits = places * sum(bit for letter, bit in zip("rwx", (4, 2, 1), strict=True) if letter in what)
        allowed = allowed & ~{"=": 7 * places, "-": bits, "+": 0}[sign] | (0 if sign == "-" else bits)
    return 0o777 & ~allowed


def _parse(path: Path) -> ElementTree.Element:
    try:
        text = path.read_bytes()
        for entity, target in _ENTITY.findall(text):
            text = text.replace(b"&%s;" % entity, _beside(path, target.decode()).read_bytes())
        return ElementTree.fromstring(text)
    except (OSError, ElementTree.ParseError) as error:
        raise UsageError(f"cannot read Hadoop's configuration file {path}: {error}") from error


def _beside(path: Path, reference: str) -> Path:
    return path.parent / re.sub(r"^file:(//)?", "", reference)


def _properties(element: ElementTree.Element, path: Path, depth: int) -> Iterator[tuple[str, str, bool]]:
    def field(name: str) -> str:
        return (element.findtext(name) or element.get(name) or "").strip()

    if depth > _MAX_DEPTH:
        raise UsageError(f"Hadoop's configuration file {path} includes itself")
    if element.tag == "property":
        yield field("name"), field("value"), field("final") == "true"
    elif element.tag == _XINCLUDE + "include":
        target = _beside(path, element.get("href", ""))
        fallback = element.find(_XINCLUDE + "fallback")
        if fallback is not None and not os.access(target, os.R_OK):
            yield from _properties(fallback, path, depth + 1)
        else:
            yield from _properties(_parse(target), target, depth + 1)
    else:
        for child in element:
            yield from _properties(child, path, depth + 1)


def _expand(value: str, settings: dict[str, str]) -> str:
    """Fill in variables. As in Hadoop, one that has no value stays as it is written."""

    def lookup(match: re.Match[str]) -> str:
        key = match[1]
        if variable := _ENVIRONMENT.fullmatch(key):
            found = os.environ.get(variable[1])
            if variable[2] and (found is None or (not found and variable[2] == ":-")):
                return variable[3]
            return match[0] if found is None else found
        if key == "user.name":
            return getpass.getuser()
        if key == "user.home":
            return str(Path.home())
        return settings.get(key, match[0])

    for _ in range(_MAX_DEPTH):
        value, before = _VARIABLE.sub(lookup, value), value
        if value == before or len(value) > _MAX_VALUE:
            break
    return value
