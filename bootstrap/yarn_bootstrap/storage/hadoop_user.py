"""Who this process is to HDFS, and where that user's home is."""

import ctypes
import os
import pwd
import re

from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.storage import hadoop_conf


def is_secure(settings: dict[str, str]) -> bool:
    return settings.get("hadoop.security.authentication", "simple").lower() != "simple"


def user(settings: dict[str, str]) -> str:
    """The user's short name."""
    # A container may run under the NodeManager's account, and has no ticket. YARN sets USER to the submitter.
    submitter = os.environ.get("USER") if "CONTAINER_ID" in os.environ else None
    if is_secure(settings):  # Hadoop ignores HADOOP_USER_NAME under Kerberos
        known = submitter or os.environ.get("HADOOP_PROXY_USER") or re.split("[/@]", _principal())[0]
    else:
        known = os.environ.get("HADOOP_USER_NAME") or submitter or ""
    try:
        return known or pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        raise UsageError(f"user id {os.geteuid()} has no name to give to HDFS. Set HADOOP_USER_NAME") from None


def home() -> str:
    settings = hadoop_conf.load()
    return f"{settings.get('dfs.user.home.dir.prefix', '/user').rstrip('/')}/{user(settings)}"


def _principal() -> str:
    """The owner of the Kerberos ticket cache, or "" if there is none. The first call to HDFS then says so."""
    try:
        krb5 = ctypes.CDLL("libkrb5.so.3")
    except OSError:
        return ""
    context, cache, principal, text = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_char_p()
    if krb5.krb5_init_context(ctypes.byref(context)):
        return ""
    try:
        failed = (
            krb5.krb5_cc_default(context, ctypes.byref(cache))
            or krb5.krb5_cc_get_principal(context, cache, ctypes.byref(principal))
            or krb5.krb5_unparse_name(context, principal, ctypes.byref(text))
        )
        return "" if failed else (text.value or b"").decode()
    finally:
        krb5.krb5_free_unparsed_name(context, text)
        krb5.krb5_free_principal(context, principal)
        if cache:
            krb5.krb5_cc_close(context, cache)
        krb5.krb5_free_context(context)
