"""The job that `predict` runs: workers take parts from the ledger, and the chief publishes them when all are there."""

import base64
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
from absl import flags

from yarn_bootstrap import FLAGS, YarnBootstrap
from yarn_bootstrap.cluster import link
from yarn_bootstrap.cluster.messages import INPUTS_PREFIX
from yarn_bootstrap.data.listing import sizes_of
from yarn_bootstrap.data.splits import Plan, Split, make_plan
from yarn_bootstrap.predict.destination import Destination
from yarn_bootstrap.predict.order import Order
from yarn_bootstrap.predict.scoring import Scorer, group_splits
from yarn_bootstrap.training.session import Leaving


class Predict(YarnBootstrap):
    def worker_do(self, server: Any, cluster_spec: Any, task_id: int) -> None:
        own, order = link.current(), Order.from_json(FLAGS.order)
        own.update(helper=True, in_session=True)
        logging.getLogger().addFilter(lambda record: " is left out: its " not in record.getMessage())  # it can be kept
        destination = Destination(order, own.briefing.run_id, lambda: own.ask("confirm"))
        if not destination.is_published():  # as it is if the last chief was lost just after that
            plan = _agreed_plan(own, order)
            scorer, parts = Scorer(order, plan), group_splits(plan, order.workers)
            own.ask("declare_input", 0, plan.fingerprint, len(parts), 1, 0)
            began = time.monotonic()
            while (leases := own.ask("take", 0, 1, True)) is not None:  # the supervisor bounds the wait for others
                for ticket, number, *_ in leases:
                    if not destination.has_part(number):
                        destination.write_part(number, _reported(own, scorer, parts[number], began))
                    own.ask("acknowledge", 0, [(ticket, None)], True)
                    own.state.ticks += 1
                _leave_if_told(own)
                time.sleep(0 if leases else 0.1)
            if task_id == 0:
                with self.busy():
                    destination.publish(len(parts))
        if task_id == 0:
            destination.tidy()


def _agreed_plan(own: link.Link, order: Order) -> Plan:
    """The first worker to list the files fixes them for the rest of the run."""
    if not (agreed := own.ask("agree_on_files", "predict", None)):
        files = order.files()
        own.ask("agree_on_files", INPUTS_PREFIX + "predict", sizes_of(files))
        offer = base64.b64encode(make_plan(files).to_bytes()).decode()
        agreed = own.ask("agree_on_files", "predict", [offer])
    return Plan.from_bytes(base64.b64decode(agreed[0]))


def _reported(
    own: link.Link, scorer: Scorer, splits: Sequence[Split], began: float
) -> Iterator[tuple[pa.Table | None, int]]:
    for split in splits:
        for table, skipped in scorer.score(split):
            _leave_if_told(own)
            own.state.examples += 0 if table is None else table.num_rows
            own.state.skipped += skipped
            own.state.seconds = time.monotonic() - began
            own.state.ticks += 1
            yield table, skipped


def _leave_if_told(own: link.Link) -> None:
    if own.orders.finish:
        raise Leaving


if __name__ == "__main__":
    flags.DEFINE_string("order", None, "What to do, as JSON.", required=True)
    Predict().start()
