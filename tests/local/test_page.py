"""The page of a real run, in real Chromium."""

import signal
from pathlib import Path

import pytest

from support.counting import held
from support.runs import until
from support.web import TALKING, browser, charts_in, shows
from yarn_bootstrap.protocol.messages import RESTART_LINE

pytestmark = pytest.mark.slow


def opened(user, tab, *job, flags=()):
    run = user.launch("run", TALKING, f"--set-env=HOLD={held(user.folder)}", *flags, "--", *job)
    tab.goto(run.until("its page", lambda status: status["page"])["page"])
    shows(tab, "#health", "Healthy: training")
    return run


def next_step(tab):
    before = tab.locator("#figures").inner_text()
    until("an update", lambda: tab.wait_for_timeout(100) or tab.locator("#figures").inner_text() != before)


def test_a_tab_follows_a_run_through_a_stall_a_restart_and_scaling_to_its_success(user, tmp_path):
    with browser() as (tab, asked):
        run = opened(user, tab, "--epochs=300", flags=["--stall-timeout=100"])
        shows(tab, "#progress", r"\d+%, about [\d:]+ left")

        tab.locator("#log-worker-1 summary").focus()
        tab.keyboard.press("Enter")
        next_step(tab)
        assert tab.evaluate("document.activeElement.parentElement.id") == "log-worker-1"
        assert tab.locator("#log-worker-1 pre").is_visible()

        loss = tab.locator("#figures dd").nth(1)
        loss.select_text()
        selected = tab.evaluate("String(getSelection())")
        next_step(tab)
        next_step(tab)
        assert tab.evaluate("String(getSelection())") == selected != "" and tab.locator("#paused").is_visible()
        tab.evaluate("getSelection().removeAllRanges()")

        chart = tab.locator("figure").first
        chart.locator(".plot").focus()
        tab.keyboard.press("Home")
        first = charts_in(tab.content())["loss"]["loss"][0][1]
        assert float(chart.locator(".u-value").last.inner_text()) == pytest.approx(first)
        chart.locator(".u-over").hover()
        assert chart.locator(".u-value").first.inner_text().startswith("0:")

        run.signal("ps", 0, signal.SIGSTOP)
        shows(tab, "#health", r"No step for \d+ s. Without one, the run fails in 1:\d\d \(--stall-timeout\)")
        run.signal("ps", 0, signal.SIGCONT)
        shows(tab, "#health", "Healthy")

        lost = run.signal("worker", 1, signal.SIGKILL)
        shows(tab, "#timeline", "It cost")
        until("its lines", lambda: tab.locator("#log-worker-1 pre").inner_text().count(" says ") == 2)
        before, _, after = tab.locator("#log-worker-1 pre").inner_text().partition(RESTART_LINE)
        assert f"pid {lost} says" in before and " says " in after
        assert f"pid {lost} says" in tab.locator("#restart-1 pre").text_content()
        assert user("scale", run.name, "--workers=6").code == 0
        shows(tab, "#timeline", "scaled to 6 workers")
        run.training(workers=6)
        next_step(tab)
        marked = chart.get_attribute("data-chart")
        assert '"restart"' in marked and '"6 workers"' in marked
        tab.screenshot(path=tmp_path / "wide.png", full_page=True)

        tab.set_viewport_size({"width": 375, "height": 700})
        next_step(tab)
        assert tab.evaluate("document.documentElement.scrollWidth") == 375
        assert tab.locator("#log-worker-1 pre").bounding_box()["width"] > 300
        tab.screenshot(path=tmp_path / "phone.png", full_page=True)

        (user.folder / "hold").unlink()
        run.result().succeeded()
        shows(tab, "#health", "Succeeded at step")
        assert "test_accuracy" in tab.locator("#metrics").inner_text() and tab.title().endswith(": succeeded")
        assert "computing" in tab.locator("#time-spent").inner_text()
        assert {url.partition("?")[0] for url in asked} == {tab.url}


@pytest.mark.parametrize("ending", ["stop", "failure", "kill"])
def test_a_tab_shows_any_other_ending(user, ending):
    with browser() as (tab, _):
        run = opened(user, tab, "--train_steps=1000000", "--fail", "--say=broken")
        if ending == "stop":
            user("stop", run.name)
            shows(tab, "#health", r"Stopped at step [\d,]+\. \w")
        elif ending == "failure":
            (user.folder / "hold").unlink()
            shows(tab, "#health", "Failed at step")
            assert "ValueError: broken" in tab.locator("#failure").inner_text()
        else:
            until("a saved loss", lambda: any("loss" in each.read_text() for each in user.folder.rglob("history.json")))
            run.process.kill()
            said = shows(tab, "#health", "No answer from the run since")
            saved = user("status", run.name).json["page"]
            assert saved in said
            tab.goto(Path(saved).as_uri())
            assert "supervised it is gone" in tab.locator("#failure").inner_text() and tab.locator("canvas").count()
        assert "running" not in tab.title() and tab.locator("#state").get_attribute("class") != "good"
