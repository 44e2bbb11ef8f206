import pytest

from yarn_bootstrap import progress
from yarn_bootstrap.protocol.status import blank
from yarn_bootstrap.ui.terminal import Display


@pytest.mark.parametrize(
    ("known", "line"),
    [
        ({"global_step": 500, "fraction": 0.26}, "training: 500 steps, 26% of the data"),
        (
            {"global_step": 500, "fraction": 0.5, "last_step": 1000, "activity": "validating"},
            "500/1000 steps, validating",
        ),
        ({"activity": "gathering statistics: 40% of the data"}, "0 steps, gathering statistics: 40% of the data"),
    ],
)
def test_the_line_has_a_total_only_if_that_is_known(monkeypatch, capsys, known, line):
    monkeypatch.setattr(progress, "PLAIN_LINE_SECONDS", 0)
    Display().show(blank("run", state="running", **known))
    assert capsys.readouterr().err.strip().endswith(line)
