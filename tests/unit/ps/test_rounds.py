"""The barrier on the ps, with a thread for each call."""

import random
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.runs import until
from yarn_bootstrap.errors import Replaced
from yarn_bootstrap.ps.rounds import Arrival, Rounds


class TwoPs:
    def __init__(self, workers):
        self.members = {"present": list(range(workers)), "idle": [], "most": workers}
        self.led, self.followed, self._pool = [], [], ThreadPoolExecutor(20)
        self.leader = Rounds(lambda some: self.led.append([a.load for a in some]), lambda: self.members, None)
        self.follower = Rounds(
            lambda some: self.followed.append([a.load for a in some]), lambda: self.members, self._ask
        )
        self.is_over = False

    def _ask(self, known):
        if self.is_over:
            raise ConnectionError
        return self.leader.decisions(known)

    def call(self, method, worker, load=None, began_in=0, quorum=None):
        arrival = Arrival(worker, worker if load is None else load, began_in, quorum)
        return self._pool.submit(lambda: method(arrival) or arrival)


@pytest.fixture
def ps():
    yield (made := TwoPs(3))
    made.is_over = True


@pytest.mark.parametrize("change", [{"present": [0, 1]}, {"idle": [2]}])
def test_a_round_waits_for_a_worker_until_it_is_lost_or_has_no_data(ps, change):
    calls = [ps.call(ps.leader.lead, worker) for worker in (1, 0)]
    assert not wait(calls, 0.3).done
    ps.members = ps.members | change
    assert [(each.result(30).counted, each.result().round) for each in calls] == [(True, 1)] * 2
    assert ps.led == [[0, 1]]


def test_a_replaced_worker_adds_nothing(ps):
    with pytest.raises(Replaced):
        ps.call(ps.leader.lead, 7).result(30)


def test_a_worker_that_is_lost_between_two_ps_holds_up_neither(ps):
    wait([ps.call(ps.leader.lead, worker) for worker in range(3)], 30)
    calls = [ps.call(ps.follower.follow, worker) for worker in range(2)]
    assert not wait(calls, 0.3).done
    ps.members = ps.members | {"present": [0, 1]}
    until("the follower", lambda: all(each.done() for each in calls))
    assert (ps.led, ps.followed) == ([[0, 1, 2]], [[0, 1]])


@pytest.mark.parametrize(("seed", "quorum"), [(0, None), (1, 2), (2, 2), (3, 1)])
def test_all_ps_apply_the_same_rounds_and_no_stale_gradient(ps, seed, quorum):
    def train(worker):
        draw, number, counted = random.Random(f"{seed} {worker}"), 0, []
        for step in range(60):
            calls = {}
            for method in draw.sample([ps.leader.lead, ps.follower.follow], 2):
                time.sleep(draw.choice([0, 0, 0.002]))
                calls[method] = ps.call(method, worker, (worker, step, number), number, quorum)
            led, followed = calls[ps.leader.lead].result(30), calls[ps.follower.follow].result(30)
            assert led.counted == followed.counted
            number, counted = led.round, counted + [led.load] * led.counted
        ps.members["present"].remove(worker)
        return counted

    with ThreadPoolExecutor(3) as pool:
        counted = [load for loads in pool.map(train, range(3)) for load in loads]

    assert ps.led == ps.followed and sorted(load for loads in ps.led for load in loads) == sorted(counted)
    assert all(began_in == number for number, loads in enumerate(ps.led) for *_, began_in in loads)
    assert (len(counted) < 180) == bool(quorum)
