"""Where a run's time went."""

import pytest

from yarn_bootstrap.protocol.messages import Heartbeat
from yarn_bootstrap.protocol.status import blank
from yarn_bootstrap.supervisor import time_breakdown
from yarn_bootstrap.ui.terminal import summary


def test_the_parts_add_up_to_the_longest_loop_across_a_restart():
    heartbeats = [
        Heartbeat(index=0, loop_seconds=60, ps_seconds=45, checkpoint_seconds=2),
        Heartbeat(index=0, loop_seconds=40, ps_seconds=30),
        Heartbeat(index=1, loop_seconds=100, ps_seconds=65, input_seconds=10, peer_seconds=20),
        Heartbeat(role="ps"),
    ]
    spent = time_breakdown.seconds(heartbeats, 8, 110)

    assert spent == {"start_up": 8, "input": 5, "computing": 15, "ps": 70, "other_workers": 10, "checkpoints": 2}
    text = summary(blank("id", time_spent=spent, advice=time_breakdown.advice(spent)))
    assert "time: start-up 8.0 s, waiting for input 5.0 s, computing 15.0 s, talking to the ps 70.0 s" in text
    assert "advice: 64% of the time went to talking to the ps." in text and "--update local" in text


@pytest.mark.parametrize("spent", [{}, {"start_up": 9, "ps": 1}, {"start_up": 40, "input": 40, "ps": 40}])
def test_a_short_or_balanced_run_gets_no_advice(spent):
    assert time_breakdown.advice(spent) is None


def test_a_job_without_our_session_is_not_divided():
    assert time_breakdown.seconds([Heartbeat(progress_count=5)], None, 0) == {}
    assert time_breakdown.seconds([Heartbeat(progress_count=5)], 3, 10) == {"start_up": 3, "training": 7}
