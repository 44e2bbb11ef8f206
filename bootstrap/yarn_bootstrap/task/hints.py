"""Common slips in a job's own code, each told in a few lines: the job's line, and what to do."""

import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from yarn_bootstrap.errors import BootstrapError, JobError
from yarn_bootstrap.names import names_of, nearest
from yarn_bootstrap.protocol.ipc import shorten

_OURS = str(Path(__file__).parents[1]) + os.sep
_LIBRARY = re.compile(r"/(tensorflow|keras|absl|optree)/|^<|__autograph_generated_file")
_OF_TYPES = re.compile(
    r"dtype|types? \[|type \w+ that does not match|expected to be an? \w+ tensor|DataType|Cast \w+ to"
)
_DECORATION = re.compile(r"\x1b\[\d+m|\[*\{\{.*?\}\}\]*|(?m:^ +File .*)|\s*Arguments received by(?s:.*)")
SHOWN_FRAMES = 3


def refuse_breakpoint(*_: Any, **__: Any) -> None:
    place = _shown(traceback.extract_stack())
    raise JobError(
        f"a task has no terminal for `breakpoint()`. Debug with `yarn-bootstrap check JOB`.\n{place}".rstrip()
    )


def place_of(function: Callable[..., Any]) -> str:
    code = inspect.unwrap(function).__code__
    return _shown([traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)])


def original(error: BaseException) -> BaseException:
    """AutoGraph raises a copy, with its own stack in the text."""
    while hasattr(error, "ag_error_metadata") and error.__context__ and hasattr(error.__context__, "ag_error_metadata"):
        error = error.__context__
    return error


def explain(error: BaseException, columns: Mapping[str, str]) -> str | None:
    """None if it is no slip that we know. `columns` has the type of each."""
    cause, frames = original(error), _frames(error)
    if isinstance(cause, BootstrapError):
        names_a_column = "has only: " in str(cause) or "the column " in str(cause)
        return "\n".join(
            filter(None, [str(cause), _shown(frames) if names_a_column and "File " not in str(cause) else ""])
        )
    text = _DECORATION.sub("", str(cause).partition("Original stack trace")[0]).strip()
    headline, advice = f"{type(cause).__name__}: {shorten(re.sub(chr(10) + '+', ' ', text), 600)}", ""
    is_of_library = bool(frames) and not _is_users(traceback.extract_tb(cause.__traceback__)[-1].filename)
    if isinstance(cause, KeyError) and cause.args and _is_in_batch(cause, columns):
        name = str(cause.args[0])
        headline, advice = f"the data has no column {name!r}.{nearest(name, columns)}", f"It has: {names_of(columns)}"
    elif isinstance(cause, ModuleNotFoundError):
        folder = Path(sys.argv[0]).resolve().parent
        advice = f"It was sought in {folder}, and among the packages of {sys.executable}. Add others with --code."
    elif isinstance(cause, ImportError) and "no known parent package" in text:
        advice = "A job's file runs as a script. For a module beside it, write `import features`, with no dot."
    elif is_of_library and columns and _OF_TYPES.search(text):
        typed = names_of(f"{name} ({kind.removesuffix(' []')})" for name, kind in columns.items())
        advice = f"The columns are: {typed}.\n  Give numbers one type with tf.cast, and text a lookup or a hash."
    elif not hasattr(cause, "ag_error_metadata"):
        return None
    return "\n".join(filter(None, [headline, _shown(frames), advice and f"  {advice}"]))


def _frames(error: BaseException) -> list[traceback.FrameSummary]:
    """Outermost first. An op that fails as it runs has those that made it."""
    cause = original(error)
    if metadata := getattr(cause, "ag_error_metadata", None):
        return [
            traceback.FrameSummary(f.filename, f.lineno, f.function_name) for f in reversed(metadata.translated_stack)
        ]
    if (op := getattr(cause, "op", None)) is not None and hasattr(op, "traceback"):
        return [traceback.FrameSummary(f.filename, f.lineno, f.name) for f in op.traceback]
    return list(traceback.extract_tb(cause.__traceback__))


def _is_users(file: str) -> bool:
    return not (file.startswith(_OURS) or _LIBRARY.search(file))


def _shown(frames: Iterable[traceback.FrameSummary]) -> str:
    own = [frame for frame in frames if _is_users(frame.filename)]
    own = [frame for frame in own if frame.name != "<module>"] or own
    return "\n".join(f'  File "{f.filename}", line {f.lineno}, in {f.name}\n    {f.line}' for f in own[-SHOWN_FRAMES:])


def _is_in_batch(error: KeyError, columns: Mapping[str, str]) -> bool:
    """Whether the code that raised it has a dict of columns at hand, which lacks that key."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    dicts = [each for each in frame.f_locals.values() if type(each) is dict and each]
    has_batch = any(each.keys() <= columns.keys() and all(hasattr(v, "dtype") for v in each.values()) for each in dicts)
    return has_batch and isinstance(error.args[0], str) and error.args[0] not in columns
