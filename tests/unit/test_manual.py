"""The manual agrees with the source, and with itself."""

import re

from support.manual import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 50
    for page, path, anchor in links:
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {path}#{anchor}"


def test_the_tutorials_job_is_the_shipped_one():
    assert (ROOT / "jobs/yarn_jobs/tabular.py").read_text() in (ROOT / "docs/tutorial.md").read_text()


def test_every_symptom_is_a_message_of_ours():
    source = re.sub(r'"\s+f?"', "", "".join(path.read_text() for path in (ROOT / "bootstrap").rglob("*.py")))
    cells = re.findall(r"(?m)^\| (.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    quoted = {text for cell in cells for text in re.findall("`(.*?)`", cell)}
    made_elsewhere = {"the loss is nan", "unrecognized arguments"}
    assert {text for text in quoted if text not in source} == made_elsewhere
