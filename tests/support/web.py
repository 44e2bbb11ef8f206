"""Fetches pages from loopback, by hand or in real Chromium."""

import contextlib
import json
import shutil
import urllib.error
import urllib.request

from support.runs import JOBS


def get(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor())
    with opener.open(urllib.request.Request(url, headers=headers), timeout=30) as reply:
        return reply.read().decode()


@contextlib.contextmanager
def browser():
    """A tab, and the list of all that it has asked for."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "this test needs `chromium` on PATH"
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--no-proxy-server"]
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=path, args=flags).new_page(
            viewport={"width": 1200, "height": 720}
        )
        tab.set_default_timeout(60_000)
        asked = []
        tab.on("request", lambda request: asked.append(request.url))
        yield tab, asked


TALKING, MARKUP = JOBS / "talking.py", "</pre><script>document.title='owned'</script><img src=x>"


def charted(board, run, tag):
    base, _, query = board.partition("?")
    if tag not in json.loads(get(f"{base}data/plugin/scalars/tags?{query}")).get(run, {}):
        return []
    return [step for _, step, _ in json.loads(get(f"{base}data/plugin/scalars/scalars?run={run}&tag={tag}&{query}"))]
