"""Fetches pages from loopback, by hand or in real Chromium."""

import contextlib
import html
import json
import re
import shutil
import socket
import urllib.error
import urllib.request

from support.runs import JOBS


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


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
        errors = []
        tab.on("pageerror", lambda error: errors.append(error) if tab.url.startswith(("file:", "http://127")) else None)
        yield tab, asked
        assert not errors


TALKING, MARKUP = JOBS / "talking.py", "</pre><script>document.title='owned'</script><img src=x>"


def charts_in(page):
    """Each chart's points, by its title and the name of the series."""
    found = re.findall(r'data-chart="([^"]*)"><figcaption>(.*?)</figcaption>', page)
    return {
        html.unescape(title): {each["name"]: each["points"] for each in json.loads(html.unescape(data))["series"]}
        for data, title in found
    }


def shows(tab, selector, pattern):
    tab.locator(selector).filter(has_text=re.compile(pattern)).first.wait_for()
    return tab.locator(selector).first.inner_text()


def charted(board, run, tag):
    base, _, query = board.partition("?")
    if tag not in json.loads(get(f"{base}data/plugin/scalars/tags?{query}")).get(run, {}):
        return []
    return [step for _, step, _ in json.loads(get(f"{base}data/plugin/scalars/scalars?run={run}&tag={tag}&{query}"))]
