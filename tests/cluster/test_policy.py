"""The supervisor's decisions, against a simulated cluster that breaks in seeded ways."""

import dataclasses
import random

import pytest

from yarn_bootstrap.protocol.config import Limits
from yarn_bootstrap.protocol.messages import PS, WORKER, Container, DesiredState, Fault, Heartbeat, Phase
from yarn_bootstrap.supervisor.policy.machine import Policy, Snapshot

LIMITS = Limits(
    max_restarts=1000, allocation_timeout=60, startup_timeout=40, heartbeat_timeout=8, stall_timeout=30, stop_timeout=20
)
TICK = 0.5
MEMORY = "2.1 GB of 2 GB physical memory used"


class World:
    """Containers are granted late, their ends are told late, and workers step while every ps that they know lives."""

    def __init__(
        self, seed=0, workers=3, ps=2, managed_session=True, capacity=99, last_step=150, limits=LIMITS, **settings
    ):
        self.rng, self.managed_session, self.capacity, self.last_step = (
            random.Random(seed),
            managed_session,
            capacity,
            last_step,
        )
        self.policy = Policy({PS: ps, WORKER: workers}, limits, **settings)
        self.containers, self.heartbeats, self.desired, self.due, self.known_ps = {}, {}, {}, {}, {}
        self.silent, self.hung, self.ends = set(), set(), {}
        self.now, self.step, self.generation, self.ports = 0, 0, 0, iter(range(1, 10**6))
        self.stop, self.scale = False, None

    def tick(self):
        self.now += TICK
        for name, container in self.containers.items():
            if container.state == "requested" and self.now >= self.due[name] and len(self.running()) < self.capacity:
                self.containers[name] = dataclasses.replace(container, state="running", host=f"node-of-{name}")
            elif name in self.ends and self.now >= self.ends[name][0]:
                self.containers[name] = dataclasses.replace(container, state="ended", message=self.ends[name][1])
            elif container.state == "running" and name not in self.silent:
                self.act(name, self.containers[name])
        heartbeats = {name: dataclasses.replace(heartbeat) for name, heartbeat in self.heartbeats.items()}
        actions = self.policy.step(
            Snapshot(heartbeats, list(self.containers.values()), True, self.stop, self.scale), self.now
        )
        self.desired |= actions.desired
        for name in self.policy.gone:
            self.containers[name] = dataclasses.replace(self.containers[name], state="ended")
        for role, size in actions.add:
            name = f"{role}_{len(self.containers)}"
            self.containers[name] = Container(name, role, "requested", size=size)
            self.due[name] = self.now + self.rng.uniform(0, 4)
        if self.policy.generation != self.generation:
            self.generation, self.step = self.policy.generation, self.step // 20 * 20
        slots = [member.slot for member in self.policy.members.values()]
        assert len(slots) == len(set(slots))

    def running(self):
        return [name for name, container in self.containers.items() if container.state == "running"]

    def serving(self):
        names = [name for name in self.running() if name in self.heartbeats and name not in self.silent]
        return {
            f"{r.host}:{r.port}" for r in map(self.heartbeats.get, names) if r.role == PS and r.phase == Phase.RUNNING
        }

    def act(self, name, container):
        if name not in self.heartbeats:
            taken = {r.index for n, r in self.heartbeats.items() if r.role == container.role and n in self.running()}
            index = min(set(range(99)) - taken)
            self.heartbeats[name] = Heartbeat(role=container.role, index=index, host=container.host)
        heartbeat, desired = self.heartbeats[name], self.desired.get(name, DesiredState())
        heartbeat.sequence += 1
        if desired.dump_stacks:
            heartbeat.stacks = f"the stack of {name}"
        if desired.incarnation != heartbeat.incarnation:
            phase = Phase.STARTING if desired.incarnation else Phase.IDLE
            member = {field: getattr(heartbeat, field) for field in ("role", "index", "host", "sequence")}
            self.heartbeats[name] = Heartbeat(desired.incarnation, phase, **member)
        elif name in self.hung:
            return
        elif heartbeat.phase == Phase.STARTING:
            heartbeat.phase, heartbeat.port = Phase.WAITING, next(self.ports)
        elif heartbeat.phase == Phase.WAITING and desired.cluster:
            assert desired.cluster[heartbeat.role][heartbeat.index] == f"{heartbeat.host}:{heartbeat.port}"
            heartbeat.phase, heartbeat.managed_session = (
                Phase.RUNNING,
                self.managed_session and heartbeat.role == WORKER,
            )
            heartbeat.in_session, self.known_ps[name] = heartbeat.role == WORKER, set(desired.cluster[PS])
        elif heartbeat.phase == Phase.RUNNING:
            self.train(name, heartbeat, desired)

    def train(self, name, heartbeat, desired):
        if desired.finish and (heartbeat.managed_session or heartbeat.role == PS):
            heartbeat.phase = Phase.DONE if heartbeat.role == PS else Phase.LEFT
        elif heartbeat.role == PS:
            return
        elif not self.known_ps[name] <= self.serving():
            self.fail(heartbeat, Fault.PEER, "lost touch")
        elif self.step >= self.last_step:
            heartbeat.phase = Phase.DONE
        else:
            self.step += 1
            heartbeat.step, heartbeat.progress_count = self.step, heartbeat.progress_count + 1

    def fail(self, heartbeat, fault, message):
        heartbeat.phase, heartbeat.fault, heartbeat.message, heartbeat.failed_at = (
            Phase.FAILED,
            fault,
            message,
            self.now,
        )

    def name_of(self, role, index):
        return next(name for name, member in self.policy.members.items() if member.slot == (role, index))

    def hurt(self, name, how):
        if how in (Fault.KILLED, Fault.FROZEN, Fault.STORAGE, Fault.ERROR):
            if name in self.heartbeats and self.heartbeats[name].phase in (
                Phase.STARTING,
                Phase.WAITING,
                Phase.RUNNING,
            ):
                self.fail(self.heartbeats[name], how, f"{how} in {name}")
            return
        self.silent.add(name)
        if how != "node lost":
            self.ends[name] = (self.now + self.rng.uniform(0, 5), how)

    def run(self, until=lambda: False, seconds=5000):
        while not (self.policy.outcome or until()):
            self.tick()
            assert self.now < seconds, "it hangs"
        return self.policy.outcome

    def training(self):
        start = self.step
        assert not self.run(
            lambda: self.step > start + 10 and all(s.phase == "running" for s in self.policy.members.values())
        )
        return self


LOSSES = [Fault.KILLED, Fault.FROZEN, "node lost", "Container preempted by scheduler"]


def stormy(seed):
    rng = random.Random(seed)
    world = World(seed, rng.randint(1, 5), rng.randint(1, 3), rng.random() < 0.7)
    for _ in range(rng.randint(1, 12)):
        pause = world.now + rng.choice([0.5, 1, 3, 10])
        if world.run(lambda pause=pause: world.now >= pause):
            break
        if rng.random() < 0.2:
            world.scale = rng.randint(1, 6)
        elif world.running():
            world.hurt(rng.choice(world.running()), rng.choice(LOSSES))
    return world


@pytest.mark.parametrize("seed", range(300))
def test_any_storm_of_losses_and_scaling_ends_in_a_true_success(seed):
    world = stormy(seed)
    assert world.run().state == "succeeded" and world.step >= world.last_step


@pytest.mark.parametrize("seed", range(100))
def test_a_stop_in_a_storm_ends_soon_and_is_no_success_unless_the_work_is_done(seed):
    world = stormy(seed)
    world.stop, asked = True, world.now
    outcome = world.run()
    assert outcome.state == "stopped" or (outcome.state == "succeeded" and world.step >= world.last_step)
    assert world.now <= asked + LIMITS.stop_timeout + LIMITS.heartbeat_timeout


@pytest.mark.parametrize("seed", range(30))
def test_the_jobs_own_error_is_the_cause_and_not_what_follows_it(seed):
    world = World(seed).training()
    culprit = world.rng.choice(world.running())
    world.hurt(culprit, Fault.ERROR)
    failed_at = world.now

    outcome = world.run()

    assert (
        outcome.exit_code == 1
        and outcome.error.endswith(f"error in {culprit}")
        and f"node-of-{culprit}" in outcome.error
    )
    assert not world.policy.totals.restarts and world.now - failed_at <= 2


def test_an_error_that_follows_a_lost_ps_is_not_the_jobs_own():
    world = World().training()
    world.hurt(world.name_of(PS, 1), "node lost")
    world.hurt(world.name_of(WORKER, 2), Fault.ERROR)
    assert world.run().state == "succeeded"
    assert [restart.task[:4] for restart in world.policy.totals.restarts] == ["ps 1"]


@pytest.mark.parametrize(("managed_session", "generations"), [(True, 0), (False, 1)])
def test_only_a_chief_without_our_session_takes_the_others_with_it(managed_session, generations):
    world = World(managed_session=managed_session).training()
    world.hurt(world.name_of(WORKER, 0), Fault.KILLED)
    assert world.run().state == "succeeded" and world.policy.generation == generations
    assert 0 < world.policy.totals.restarts[0].seconds < 5


def test_lost_containers_spend_no_budget_and_killed_tasks_do():
    world = World(last_step=10**6, limits=dataclasses.replace(LIMITS, max_restarts=1))
    for how in ["node lost", "Container preempted by scheduler", "Container released on a *lost* node", Fault.KILLED]:
        world.training().hurt(world.name_of(WORKER, 1), how)
        count = len(world.policy.totals.restarts)
        world.run(lambda count=count: len(world.policy.totals.restarts) > count)
        world.run(lambda: world.policy.totals.restarts[-1].seconds)
    world.hurt(world.name_of(WORKER, 2), Fault.KILLED)
    assert (world.run().exit_code, len(world.policy.totals.restarts)) == (75, 4)


@pytest.mark.parametrize(
    ("message", "hint"), [(MEMORY, "physical"), (MEMORY.replace("physical", "virtual"), "vmem-pmem")]
)
def test_memory_grows_up_to_its_cap(message, hint):
    world = World(last_step=10**6, sizes={PS: [2048], WORKER: [2048, 4096]}).training()
    world.hurt(world.name_of(WORKER, 1), message)
    world.run(lambda: world.policy.totals.restarts and world.policy.totals.restarts[0].seconds)
    assert world.containers[world.name_of(WORKER, 1)].size == 1
    assert "--worker-memory 4096MiB" in world.policy.totals.notes[0] and hint in world.policy.totals.notes[0]

    world.hurt(world.name_of(WORKER, 1), message)
    assert "4096 MiB is the most" in world.run().error and hint in world.policy.outcome.error


def test_a_full_queue_fails_by_its_deadline_unless_fewer_workers_will_do():
    world = World(workers=5, ps=1, capacity=3)
    outcome = world.run()
    assert outcome.exit_code == 75 and " of 5 granted) after 60 s" in outcome.error and world.step == 0

    world = World(workers=5, ps=1, capacity=5, min_workers=2, last_step=3000)
    world.run(lambda: world.now > 100)
    assert world.policy.granted == {PS: 1, WORKER: 4, "evaluator": 0} and world.step > 100
    world.capacity = 6
    assert world.run().state == "succeeded" and world.policy.totals.members[WORKER, 4].heartbeat.progress_count


@pytest.mark.parametrize("role", [PS, WORKER])
def test_on_a_full_queue_workers_give_way_to_a_ps_or_the_chief(role):
    world = World(workers=3, ps=1, capacity=4, last_step=400).training()
    world.capacity = 2
    for slot in [(WORKER, 2), (role, 0)]:
        world.hurt(world.name_of(*slot), "Container preempted by scheduler")

    assert world.run().state == "succeeded" and world.step >= 400
    assert any("gave up its container" in note for note in world.policy.totals.notes)


def test_a_ps_that_stalls_before_it_has_an_address_is_named():
    world = World()
    world.run(lambda: any(member.slot == (PS, 1) for member in world.policy.members.values()))
    world.hung.add(name := world.name_of(PS, 1))
    error = world.run().error
    assert error.startswith(f"ps 1 on node-of-{name} has no address 40 s") and f"the stack of {name}" in error


def test_a_stall_fails_unless_a_worker_says_that_it_is_busy():
    world = World().training()
    world.hung |= set(world.running())
    world.heartbeats[world.name_of(WORKER, 0)].busy = True
    assert not world.run(lambda: world.now > 500)
    world.heartbeats[world.name_of(WORKER, 0)].busy = False
    assert "stood still" in world.run().error and world.policy.outcome.error.count("the stack of") == 5


def test_containers_that_keep_ending_before_they_report_fail_the_run():
    world = World(start_hint=" Does it have /opt/python?")
    while not world.policy.outcome:
        for name, container in world.containers.items():
            if container.role == PS and name not in world.silent:
                world.silent.add(name)
                world.ends[name] = (world.due[name] + 1, "Container failed during execution")
        world.run(lambda start=world.now: world.now > start)
    assert "a ps container on node-of-ps_" in world.policy.outcome.error and "/opt/python" in world.policy.outcome.error


def test_storage_that_stays_away_ends_the_run_after_a_few_tries():
    world = World(last_step=10**6)
    for _ in range(4):
        world.training().hurt(world.name_of(WORKER, 1), Fault.STORAGE)
    assert world.run().exit_code == 75 and "tried 4 times" in world.policy.outcome.error
