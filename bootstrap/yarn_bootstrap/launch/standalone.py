"""Runs a job in the process that it was started in, with the agent and the supervisor as threads.

Such a run is watched, recorded and ended like any other. Nothing can start its tasks again, so any loss ends it.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable, Sequence

from yarn_bootstrap import job_flags, storage
from yarn_bootstrap.cluster import agent, failure, gpus, link, rpc
from yarn_bootstrap.cluster.messages import Orders, Phase, Report
from yarn_bootstrap.cluster.supervisor import Supervisor
from yarn_bootstrap.cluster.tasks import OwnTask
from yarn_bootstrap.errors import INTERRUPTED_EXIT_CODE, BootstrapError, ClusterError
from yarn_bootstrap.launch import display, provenance
from yarn_bootstrap.launch.meeting import Berth, Lead, Meeting, meet
from yarn_bootstrap.launch.oversight import follow_tokens
from yarn_bootstrap.launch.request import RUNS_FOLDER, Request

LINGER_SECONDS = 3 * agent.BEAT_SECONDS  # for the others to read how it ended, before the lead's store goes


def run(unused_args: Sequence[str] | None, take_part: Callable[[link.Link, Berth], None]) -> None:
    """Returns if this task's part succeeded. Otherwise it prints the cause, and exits."""
    rpc.bypass_proxies()
    try:
        job_flags.parse(unused_args)
        _Standalone(meet()).run(take_part)
    except BootstrapError as error:
        print(f"error: {error}", file=sys.stderr)
        if "SKEIN_APPMASTER_ADDRESS" in os.environ:
            from yarn_bootstrap.launch.master import fail_application

            fail_application(str(error))
        raise SystemExit(error.exit_code) from None


class _Standalone:
    def __init__(self, meeting: Meeting) -> None:
        self._meeting = meeting
        self._verdict: Orders | None = None  # the supervisor's, if it runs here
        self._supervised = threading.Event()
        self._returned = threading.Event()
        self._interrupted = False

    def run(self, take_part: Callable[[link.Link, Berth], None]) -> None:
        meeting = self._meeting
        if meeting.lead:
            on_cluster = "SKEIN_APPLICATION_ID" in os.environ
            ckp_dir = storage.qualify(f"{RUNS_FOLDER}/{meeting.lead.run_id}", on_cluster)
            threading.Thread(target=self._supervise, args=(meeting.lead, ckp_dir, on_cluster), daemon=True).start()
        briefing = agent.await_briefing(meeting.store)
        ours, agents = link.line_pair()
        own = link.Link(ours, briefing, meeting.secret, meeting.role, meeting.index, meeting.host)
        own.open()
        link.set_current(own)
        task = OwnTask(agents, threading.get_ident())
        watcher = threading.Thread(target=self._watch, args=(task, 3 * briefing.heartbeat_timeout), daemon=True)
        watcher.start()
        try:
            if not meeting.berth.alone:
                gpus.choose(own.role, f"{own.role} {own.index} on {own.host}", own.note)
            take_part(own, meeting.berth)
        except KeyboardInterrupt:
            self._interrupted = True
            own.update(phase=Phase.LEFT, wants_stop=True)
        except BaseException as error:  # noqa: BLE001 (it is reported, and comes back as the verdict)
            if own.state.phase != Phase.LEFT:
                failure.report(own, error)
        self._returned.set()
        watcher.join()  # the supervisor has deadlines for the rest of the run, and the watcher one for the supervisor
        own.closed = True
        link.set_current(None)
        if code := self._conclude():
            raise SystemExit(code)

    def _supervise(self, lead: Lead, ckp_dir: str, on_cluster: bool) -> None:
        try:
            request = Request(
                sys.argv[0],
                workers=lead.counts["worker"],
                ps=lead.counts["ps"],
                evaluator=bool(lead.counts.get("evaluator")),
            )
            briefing = request.briefing(lead.run_id, ckp_dir, on_cluster, lead.address)
            policy = request.policy(recover=False)
            supervisor = Supervisor(briefing, request.title, policy, self._meeting.store, lead.containers, lead.desk)
            supervisor.provenance.known = provenance.of_this_process(request.workers, request.ps, on_cluster)
            follow_tokens(supervisor, request)
            with display.Display() as progress:
                status = supervisor.run(None, lambda now: progress.show(now) if now["state"] != "pending" else None)
                progress.show(status)
            print(display.summary(status), flush=True)
            self._verdict = Orders(exit_code=status["exit_code"], reason=status["error"] or "the run was stopped")
            lead.announce(status)
            supervisor.dismiss_all(status)
            time.sleep(0 if self._meeting.berth.alone else LINGER_SECONDS)
        finally:
            self._supervised.set()

    def _watch(self, task: OwnTask, patience: float) -> None:
        meeting = self._meeting

        def leave() -> bool:
            return self._supervised.is_set() if meeting.lead else task.state.phase == Phase.DONE

        seat = Report(role=meeting.role, index=meeting.index, host=meeting.host)
        orders = agent.serve(meeting.store, meeting.container, seat, task, patience, leave)
        if meeting.lead:
            self._supervised.wait(patience)
            self._verdict = self._verdict or Orders(exit_code=ClusterError.exit_code, reason="its supervisor failed")
        else:
            self._verdict = orders
        if not self._returned.wait(1):  # the job is still at work, or stuck, and only this can end it
            code = self._conclude()
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(code)

    def _conclude(self) -> int:
        verdict = self._verdict or Orders(exit_code=ClusterError.exit_code, reason="its agent failed")
        if verdict.exit_code:
            print(f"error: {verdict.reason}", file=sys.stderr, flush=True)
        return INTERRUPTED_EXIT_CODE if self._interrupted else verdict.exit_code or 0
