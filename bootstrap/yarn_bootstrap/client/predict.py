"""Scoring is a run of its own, with workers and no ps."""

import dataclasses
import logging
import uuid
from typing import Any

from yarn_bootstrap import storage
from yarn_bootstrap.client import registry, start
from yarn_bootstrap.data.blocks import read_options
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.predict import destination
from yarn_bootstrap.predict.config import JOB, PredictConfig, find_model
from yarn_bootstrap.protocol.commands import Scoring
from yarn_bootstrap.protocol.config import Placement
from yarn_bootstrap.protocol.settings import flag_of
from yarn_bootstrap.protocol.status import LIVE_STATES
from yarn_bootstrap.rundir import record
from yarn_bootstrap.storage import staging
from yarn_bootstrap.storage.uris import split_list


def prepare(model: str, data: str, dest: str, given: Scoring) -> tuple[Scoring, PredictConfig]:
    """The run to start, and what its workers are told. What is sure to fail is refused here."""
    for name in () if given.yarn else (*given.changed(Placement), *filter(vars(given).get, ("dry_run", "detach"))):
        raise UsageError(f"{flag_of(name)} needs --yarn")
    if not all(map(str.strip, (model, data, dest))):
        raise UsageError("MODEL, DATA or DEST is empty. Is a variable in the command unset?")
    if given.max_skipped_share is not None and not given.skip_bad:
        raise UsageError("--max-skipped-share needs --skip-bad")
    paths = split_list(data)
    if (
        paths[1:]
        and "://" not in paths[-1]
        and not data.startswith("hive:")
        and storage.stat(storage.qualify(data, given.yarn))
    ):
        paths = [data]  # a name with a comma in it
    config = PredictConfig(
        model=find_model(storage.qualify(model, given.yarn)),
        data=[storage.qualify(path, given.yarn) for path in paths],
        dest=storage.qualify(dest, given.yarn).rstrip("/"),
        inputs=dict(each.split("=", 1) for each in given.input),
        outputs=list(dict.fromkeys(given.outputs)),
        keep=list(dict.fromkeys(given.keep)),
        options=read_options(given),
        where=list(given.where),
        max_skipped_share=given.max_skipped_share,
        data_version=given.data_version,
        data_as_of=given.data_as_of,
        **{
            n: getattr(given, n)
            for n in ("workers", "signature", "batch_size", "skip_bad", "overwrite", "require_success", "squeeze")
        },
    )
    config.files()
    staging.sweep(storage.parent(config.dest), record.is_over)
    destination.refuse_to_replace(config)
    record_dir = None if given.yarn else registry.home() / "predictions" / uuid.uuid4().hex
    args = {"order": config.to_json(), "ckp_dir": record_dir}
    return dataclasses.replace(given, job=JOB, args=args, name=given.name or "predict", ps=0, min_workers=1), config


def score(run: Scoring, config: PredictConfig) -> tuple[Any, bool]:
    """The last status with `model`, `dest` and `records`, and whether following the run was interrupted."""
    status, interrupted = start.in_foreground(run, run.yarn, claims_name=False)
    result = {**status, "model": config.model, "dest": config.dest, "records": None}
    if status["state"] not in LIVE_STATES:
        try:
            destination.Destination(config, status["id"]).stage.remove()
        except OSError as error:
            logging.warning("an unfinished folder is left behind: %s", error)
    if status["state"] == "succeeded":
        receipt = destination.receipt(config.dest)  # the run's own counts include what lost workers did in vain
        result |= {"records": receipt["records"], "examples": receipt["records"], "skipped_records": receipt["skipped"]}
    return result, interrupted
