"""Who this process is to HDFS, and where that user's home is."""

import os
import pwd
import re
from pathlib import Path

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.storage import hadoop_conf, kerberos, tokens

KEYTAB, PRINCIPAL, PROXY_USER = "YARN_BOOTSTRAP_KEYTAB", "YARN_BOOTSTRAP_PRINCIPAL", "HADOOP_PROXY_USER"
CLIENT, HOME = "YARN_BOOTSTRAP_HDFS_CLIENT", "YARN_BOOTSTRAP_HDFS_HOME"


def is_secure(settings: dict[str, str]) -> bool:
    return settings.get("hadoop.security.authentication", "simple").lower() != "simple"


def user(settings: dict[str, str]) -> str:
    """The user's short name."""
    # A container may run under the NodeManager's account, and has no ticket. YARN sets USER to the submitter.
    submitter = os.environ.get("USER") if "CONTAINER_ID" in os.environ else None
    if is_secure(settings):  # Hadoop ignores HADOOP_USER_NAME under Kerberos
        known = os.environ.get(PROXY_USER) or submitter or short_name(_token_owner() or principal(), settings)
    else:
        known = os.environ.get("HADOOP_USER_NAME") or submitter or ""
    try:
        return known or pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise UsageError(f"user id {os.geteuid()} has no name to give to HDFS. Set HADOOP_USER_NAME") from None


def short_name(name: str, settings: dict[str, str]) -> str:
    """Of a principal."""
    return kerberos.short_name(name, settings.get("hadoop.security.auth_to_local", ""), kerberos.default_realm)


def _token_owner() -> str:
    return next((token.owner for token in tokens.current() if token.kind == tokens.HDFS), "")


def home() -> str:
    if given := os.environ.get(HOME):
        if not given.startswith("/"):
            raise UsageError(f"{HOME} is a path on the default file system, such as /user/me, and not {given!r}")
        return given
    settings, key = hadoop_conf.load(), "dfs.user.home.dir.prefix"
    if viewfs := re.match(r"viewfs:(?://([^/]*))?", hadoop_conf.default_fs()):
        key = f"fs.viewfs.mounttable.{hadoop_conf.mount_table(viewfs[1] or '', settings)}.homedir"
    return f"{settings.get(key, '/user').rstrip('/')}/{user(settings)}"


def keytab_login() -> tuple[str, str] | None:
    """The keytab and the principal, if they are given."""
    keytab, name = os.environ.get(KEYTAB), os.environ.get(PRINCIPAL)
    if bool(keytab) != bool(name):
        raise UsageError(f"--keytab and --principal ({KEYTAB} and {PRINCIPAL}) go together")
    if keytab and not (Path(keytab).is_file() and os.access(keytab, os.R_OK)):
        raise UsageError(f"--keytab: there is no readable file {keytab}")
    return (keytab, name) if keytab and name else None


def proxy_user() -> str:
    """The user for whom a Kerberos principal acts, or ""."""
    return os.environ.get(PROXY_USER, "") if is_secure(hadoop_conf.load()) else ""


def identity() -> tuple[str | None, ...]:
    """All that decides as whom, and by which client, a connection is made."""
    names = ("HADOOP_CONF_DIR", "HADOOP_USER_NAME", KEYTAB, PRINCIPAL, PROXY_USER, tokens.VARIABLE, CLIENT)
    return tuple(map(os.environ.get, names))


def principal() -> str:
    """That of the keytab, or the owner of the ticket cache, or "" if there is none. A call to HDFS then says so."""
    return login[1] if (login := keytab_login()) else kerberos.ticket_owner()
