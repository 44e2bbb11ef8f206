"""Runs the code blocks of a page of the manual, in order, as a reader would."""

import re
import shlex
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# With these the cluster runs already, and its nodes use this Python, since unpacking one takes minutes.
SHORT_CUTS = f"""
mkdir -p mini && touch mini/env.sh
yarn-bootstrap() {{
    if [[ $1 == submit || $* == *--yarn* ]]; then set -- "$1" --env {shlex.quote(sys.executable)} "${{@:2}}"; fi
    [[ $1 == minicluster ]] || command yarn-bootstrap "$@"
}}
"""


def section(page, start, end=None):
    text = (ROOT / page).read_text()
    return text[text.index(f"\n## {start}") : text.index(f"\n## {end}") if end else None]


def follow(user, text, prelude=""):
    """Python is saved if the text before it gives it a name, and is run otherwise. Returns what was printed."""
    script = ["set -e", f'PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"', prelude]
    for name, kind, code in re.findall(r"(?s)(?:as `([\w.]+)`:\n\n)?```(sh|python)\n(.*?)```", text):
        if name:
            (user.folder / name).write_text(code)
        else:
            script.append(code if kind == "sh" else f"python -c {shlex.quote(code)}")
    result = user.start("bash", "-c", "\n".join(script)).result(1500)
    assert result.code == 0, result.out + result.err
    return result.out


def figures(name, out):
    return [float(text.replace(",", "")) for text in re.findall(rf"(?m)^  {name}: ([\d,]*\d(?:\.\d+)?)", out)]
