"""Frozen dataclasses whose fields are settings. A field is declared once, and is a flag, a TOML key and a keyword."""

import dataclasses
import datetime
import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

from yarn_bootstrap.errors import UsageError

LEAST_MIB = 256


def setting(
    default: Any,
    text: str,
    parse: Callable[[str], Any] = str,
    metavar: str = "N",
    only: Collection[str] = (),
    **how: Any,
) -> Any:
    """`parse` raises ValueError for a wrong text. With `bool` the setting is a switch. With a tuple for its default it
    is repeatable, and `parse` may return a list. `only` names the commands that take it, if not all of its class's do.
    """
    return dataclasses.field(
        default=default, metadata={"help": text, "parse": parse, "metavar": metavar, "only": only}, **how
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    def __post_init__(self) -> None:
        vars(self).update({each.name: _parsed(each, getattr(self, each.name)) for each in self.fields()})

    @classmethod
    def fields(cls, command: str = "") -> list[dataclasses.Field[Any]]:
        return [
            each for each in dataclasses.fields(cls) if not command or command in (each.metadata["only"] or [command])
        ]

    @classmethod
    def parse(cls, given: Mapping[str, Any], command: str) -> dict[str, Any]:
        """Check each value on its own. Keys may have dashes, and None stands for the default."""
        known, values = {each.name: each for each in cls.fields(command)}, {}
        for key, value in given.items():
            if (name := key.replace("-", "_")) not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = (
                    f" Did you mean {close[0]}?"
                    if close
                    else " The flags of the job go under `args`." * ("args" in known)
                )
                raise UsageError(f"`yarn-bootstrap {command}` has no setting {key}.{hint}")
            if value is not None:
                values[name] = _parsed(known[name], value)
        return values

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any], command: str) -> Self:
        return cls(**cls.parse(given, command))

    def changed(self, kind: type["Settings"], command: str = "") -> dict[str, Any]:
        """Those of one class's settings that do not have their defaults."""
        return {f.name: getattr(self, f.name) for f in kind.fields(command) if getattr(self, f.name) != f.default}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parsed(field: dataclasses.Field[Any], value: Any) -> Any:
    """A value may be given as text, or as what that text stands for. So parsing it again changes nothing."""
    name, parse, is_repeatable = field.name, field.metadata["parse"], isinstance(field.default, tuple)
    if value is None or (type(value) is type(field.default) and value == field.default):
        return field.default
    if name == "args":
        return _job_args(value)
    if (parse is bool) != isinstance(value, bool):
        raise UsageError(
            f"the setting {name} is {'true or false' if parse is bool else 'no switch'}, and not {value!r}"
        )
    if isinstance(value, Mapping | list | tuple) and not is_repeatable:
        raise UsageError(f"the setting {name} takes one value, not {value!r}")
    if isinstance(value, Mapping):
        value = [f"{key}={_text(key, each)}" for key, each in value.items()]
    try:
        values = [value if parse is bool else parse(_text(name, each)) for each in _listed(value)]
    except ValueError as error:
        raise UsageError(f"{flag_of(name)}: {error}") from None
    return tuple(item for each in values for item in _listed(each)) if is_repeatable else values[0]


def _job_args(args: Any) -> tuple[str, ...]:
    """From a list, which is taken as it is, or from the job's flags by name."""
    if isinstance(args, list | tuple):
        return tuple(_text("args", each) for each in args)
    if not isinstance(args, Mapping):
        raise UsageError(f"`args` is a list of the job's arguments, or a table of its flags, not {args!r}")
    flags = []
    for name, value in args.items():
        if isinstance(value, bool):
            flags.append(f"--{name}" if value else f"--no{name}")
        elif value is not None:  # our flags that may be repeated take commas too
            flags.append(f"--{name}={','.join(_text(name, each) for each in _listed(value))}")
    return tuple(flags)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _text(key: str, value: Any) -> str:
    if not isinstance(value, str | int | float | os.PathLike | datetime.date):
        raise UsageError(f"the setting {key} holds a {type(value).__name__}, where a text or a number belongs")
    return str(value).lower() if isinstance(value, bool) else str(value)


def matching(pattern: str, meaning: str, convert: Callable[[str], Any] = str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(f"{text!r} is not {meaning}")
        return convert(text)

    return parse


def commas(text: str) -> list[str]:
    return text.split(",")


count = matching(r"\d+", "a whole number of 0 or more", int)
positive = matching(r"0*[1-9]\d*", "a whole number of 1 or more", int)
filled = matching(r".*\S.*", "filled in. Is a variable in the command unset?")


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(f"{text} is not a number of seconds above 0")
    return float(text)


def share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError(f"{text} is not a share from 0 to 1")
    return float(text)


def mebibytes(text: str) -> int:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(?:([MGT])(?:I?B)?)?", text.strip().upper())
    mib = match and round(float(match[1]) * 1024 ** "MGT".index(match[2] or "M"))
    if not mib or mib < LEAST_MIB:
        raise ValueError(f"{text!r} is not a size like 4GiB or 1536MiB, of {LEAST_MIB} MiB or more")
    return mib
