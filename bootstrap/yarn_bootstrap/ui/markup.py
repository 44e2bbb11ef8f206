"""HTML pages that load nothing else. All text in them that is not ours goes through `tag`."""

import base64
import functools
import hashlib
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

_STYLES = ("vendor/uplot.min.css", "page.css")
_CHARTS, _UPDATES = ("vendor/uplot.min.js", "charts.js"), ("vendor/idiomorph.min.js", "live.js")


class Markup(str):
    """Text that is HTML already."""


def tag(name: str, *children: object, **attributes: str) -> Markup:
    """A child that is None is left out. In an attribute's name, `_` stands for `-`."""
    opening = "".join(f' {key.rstrip("_").replace("_", "-")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(each if isinstance(each, Markup) else escape(str(each)) for each in children if each is not None)
    return Markup(f"<{name}{opening}>{inside}</{name}>")


def row(kind: str, cells: Iterable[object], **attributes: str) -> Markup:
    return tag("tr", *(tag(kind, cell) for cell in cells), **attributes)


@functools.cache
def _static(names: Sequence[str]) -> str:
    return "\n".join(resources.files(__package__).joinpath("static", name).read_text("utf-8") for name in names)


def document(title: str, main: Markup, live: bool = False) -> str:
    """A `live` one keeps asking its server for a newer `main`."""
    script = _static(_CHARTS + _UPDATES * live)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    allowed = f"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'"
    allowed += "; connect-src 'self'" * live
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{allowed}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"{tag('title', title)}<style>{_static(_STYLES)}</style></head>"
        f"<body>{main}<script>{script}</script></body></html>"
    )
