"""What the Kerberos library knows of this process, and the name that Hadoop makes of a principal."""

import contextlib
import ctypes
import re
from collections.abc import Callable, Iterator

from yarn_bootstrap.errors import UsageError

_RULE = re.compile(r"DEFAULT|RULE:\[(\d*):([^\]]*)\](?:\(([^)]*)\))?(?:s/([^/]*)/([^/]*)/(g)?)?/?(L)?")


@contextlib.contextmanager
def _library() -> Iterator[tuple[ctypes.CDLL, ctypes.c_void_p] | None]:
    """With its context. None if it is not installed or not set up."""
    try:
        krb5, context = ctypes.CDLL("libkrb5.so.3"), ctypes.c_void_p()
    except OSError:
        krb5 = None
    if not krb5 or krb5.krb5_init_context(ctypes.byref(context)):
        yield None
        return
    try:
        yield krb5, context
    finally:
        krb5.krb5_free_context(context)


def ticket_owner() -> str:
    """Empty if there is no ticket cache."""
    with _library() as loaded:
        if not loaded:
            return ""
        (krb5, context), cache, owner, text = loaded, ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_char_p()
        failed = (
            krb5.krb5_cc_default(context, ctypes.byref(cache))
            or krb5.krb5_cc_get_principal(context, cache, ctypes.byref(owner))
            or krb5.krb5_unparse_name(context, owner, ctypes.byref(text))
        )
        name = b"" if failed else text.value or b""
        krb5.krb5_free_unparsed_name(context, text)
        krb5.krb5_free_principal(context, owner)
        if cache:
            krb5.krb5_cc_close(context, cache)
        return name.decode()


def default_realm() -> str:
    with _library() as loaded:
        text = ctypes.c_char_p()
        if not loaded or loaded[0].krb5_get_default_realm(loaded[1], ctypes.byref(text)):
            return ""
        realm = text.value or b""
        loaded[0].krb5_free_default_realm(loaded[1], text)
        return realm.decode()


def short_name(principal: str, rules: str, own_realm: Callable[[], str]) -> str:
    """By the first rule of `hadoop.security.auth_to_local` that applies, or else the principal's first part."""
    name, _, realm = principal.partition("@")
    parts = [realm, *name.split("/")]
    for rule in _RULE.finditer(rules) if realm else ():
        count, form, wanted, old, new, everywhere, lower = rule.groups()
        if form is None and realm == own_realm():
            break
        if form is None or count != str(len(parts) - 1):
            continue
        try:
            text = re.sub(r"\$(\d+)", lambda number: parts[int(number[1])], form)
            if wanted is not None and not re.fullmatch(_from_java(wanted), text):
                continue
            if old is not None:
                text = re.sub(_from_java(old), re.sub(r"\$(\d)", r"\\g<\1>", new), text, count=0 if everywhere else 1)
        except (re.error, IndexError) as error:
            raise UsageError(
                f"cannot apply {rule[0]} of hadoop.security.auth_to_local: {error}\n  Set YARN_BOOTSTRAP_HDFS_HOME."
            ) from error
        return text.lower() if lower else text
    return parts[1]


def _from_java(pattern: str) -> str:
    return re.sub(r"\\Q(.*?)(?:\\E|$)", lambda quoted: re.escape(quoted[1]), pattern)
