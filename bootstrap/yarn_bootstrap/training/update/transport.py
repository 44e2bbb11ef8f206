"""Chooses between the exchange and TensorFlow's distributed session."""

import tensorflow.compat.v1 as tf

from yarn_bootstrap.errors import ClusterError, JobError, UsageError
from yarn_bootstrap.job_flags import EXCHANGE_FLAGS, given, settings
from yarn_bootstrap.protocol.messages import PS
from yarn_bootstrap.ps.client import Client
from yarn_bootstrap.task.context import TaskContext
from yarn_bootstrap.training.exchange.placement import Placement, Unsupported, ps_of
from yarn_bootstrap.training.exchange.plan import Plan
from yarn_bootstrap.training.exchange.recording import Update
from yarn_bootstrap.training.exchange.worker_graph import WorkerGraph
from yarn_bootstrap.training.input.adapters import Queued
from yarn_bootstrap.training.update.exchange import Exchange
from yarn_bootstrap.training.update.rule import Unsaved, UpdateRule

KEY = "transport"  # under `sync` the workers must agree, since each transport has its own barrier


def choose(task: TaskContext, rule: UpdateRule, step: tf.Variable, config: tf.ConfigProto | None) -> UpdateRule:
    """Call it once the job has built its graph."""
    if not rule.update.train_ops:
        _note_unused(
            task,
            "the run has no ps" if settings.update != "local" else "--update local has its own pushes",
            "transport",
            *EXCHANGE_FLAGS,
        )
        return rule
    if settings.transport == "tensorflow":
        _refuse_tables(rule, UsageError, "--transport is tensorflow")
        return rule
    try:
        worker, base = _plan(rule.update, step)
        clients = [Client(task, index) for index in range(len((task.cluster or {})[PS]))]
        found: Exchange | str = Exchange(task, rule, worker, base, clients, config)
    except Unsupported as reason:
        found = str(reason)
    if settings.update == "sync":
        own = "" if isinstance(found, Exchange) else found
        if agreed := task.shared.set_if_absent(KEY, own):
            found = agreed
        elif own:
            raise ClusterError(
                f"this worker cannot use the exchange, as the others do: {own}. Try --transport tensorflow."
            )
    if isinstance(found, Exchange):
        return found
    _refuse_tables(rule, JobError, found)
    task.note(f"steps take TensorFlow's slower transport: {found}")
    _note_unused(task, "steps take TensorFlow's transport", *EXCHANGE_FLAGS)
    return rule


def _refuse_tables(rule: UpdateRule, error: type[Exception], why: str) -> None:
    if rule.update.pushes and settings.update == "sync":
        raise error(f"under --update sync an embedding table needs the exchange, but {why}.\n  Use --update async.")


def _note_unused(task: TaskContext, why: str, *names: str) -> None:
    for name in given(*names):
        task.note(f"--{name} has no effect: {why}")


def _plan(update: Update, step: tf.Variable) -> tuple[WorkerGraph, Plan]:
    """Of the least that a step does. The first plan only shows what the worker uses of each variable."""
    if ps_of(step.op) is None:
        raise Unsupported("the global step is on no ps")
    variables = [*tf.global_variables(), *tf.local_variables(), *tf.get_collection(Unsaved), step]
    worker = WorkerGraph(Placement(update, variables), tf.get_collection(Queued))
    fetches = [*update.train_ops, step.graph.as_graph_element(step)]
    plan = Plan(worker, fetches, ())
    if worker.use_rows(plan.ops):
        plan = Plan(worker, fetches, ())
    plan.refuse_whole_tables()
    return worker, plan
