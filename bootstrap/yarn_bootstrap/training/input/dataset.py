"""Data as a job sees it: opened once for the whole run, and shared between its workers."""

import base64
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import tensorflow.compat.v1 as tf

from yarn_bootstrap import storage
from yarn_bootstrap.data import mnist, padding
from yarn_bootstrap.data.blocks import Columns, ReadOptions
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.files import DataFile, sizes_of
from yarn_bootstrap.data.reader import Chunk, Reader
from yarn_bootstrap.data.splits import Plan, make_plan
from yarn_bootstrap.data.tables.directory import find_parts
from yarn_bootstrap.data.tables.partitions import Selection
from yarn_bootstrap.errors import UsageError
from yarn_bootstrap.job_flags import FLAGS, refuse, settings
from yarn_bootstrap.protocol.messages import INPUTS_PREFIX
from yarn_bootstrap.storage.uris import split_list
from yarn_bootstrap.task import context
from yarn_bootstrap.training.input import adapters, skip_counter
from yarn_bootstrap.training.input.shuffle_buffer import buffer_bytes, concatenate, size_of
from yarn_bootstrap.training.input.stream import BatchStream, inputs_of
from yarn_bootstrap.waiting import wait_for

CACHED_BYTES = 64 << 20  # data up to this size stays in memory between epochs

T = TypeVar("T")
Paths = str | Sequence[str]


class Dataset:
    """Files of records. A batch is a dict of `features`.

    `shuffle_batch`, `tf_dataset` and `batches` each share the data between the workers, so every worker must make the
    same calls in the same order. Together they see each record `epochs` times, or without end. `epochs` and `seed`
    default to the training flags. A batch counts as trained on once the job asks for the next.
    """

    def __init__(self, reader: Reader) -> None:
        self.features: dict[str, Feature] = reader.features
        self._reader, self._is_noted = reader, False
        self._cache: dict[int, list[Chunk]] = {}
        self._room = CACHED_BYTES if reader.plan.size <= CACHED_BYTES else 0

    def shuffle_batch(self, batch_size: int, epochs: int | None = None, seed: int | None = None) -> dict[str, Any]:
        """Tensors from a queue. Each run that needs them takes the next batch."""
        return adapters.shuffle_batch(self._stream(batch_size, epochs, seed), self.features, _or(seed, settings.seed))

    def tf_dataset(self, batch_size: int, epochs: int | None = None, seed: int | None = None) -> tf.data.Dataset:
        """Shuffled batches, read ahead. Add no `prefetch`, or a stop may count batches that no step has seen."""
        return adapters.tf_dataset(self._stream(batch_size, epochs, seed), self.features)

    def batches(self, batch_size: int, epochs: int | None = None, seed: int | None = None) -> Iterator[Columns]:
        """Shuffled NumPy arrays, for `feed_dict`."""
        return adapters.numpy_batches(self._stream(batch_size, epochs, seed), self.features)

    def scan(self, batch_size: int) -> Iterator[Columns]:
        """Every record once, in order, as NumPy arrays, for this task alone."""
        _check_count("batch_size", batch_size)
        pieces: list[Columns] = []
        rows = read = skipped = 0
        for split in range(len(self._reader.plan.splits)):
            for chunk in self._read(split, 0):
                context.current().state.skipped += chunk.skipped
                read, skipped = read + chunk.rows + chunk.skipped, skipped + chunk.skipped
                pieces, rows = [*pieces, chunk.columns], rows + chunk.rows
                while rows >= batch_size:
                    whole = concatenate(pieces)
                    yield padding.pad({name: column[:batch_size] for name, column in whole.items()}, self.features)
                    pieces, rows = [{name: column[batch_size:] for name, column in whole.items()}], rows - batch_size
        task, first = context.current(), self._reader.plan.files[0].uri
        may_note = task.index == 0 and not self._is_noted
        self._is_noted |= skip_counter.judge(task, f"the data that begins with {first}", read, skipped, may_note)
        if rows:
            yield padding.pad(concatenate(pieces), self.features)

    def _stream(self, batch_size: int, epochs: int | None, seed: int | None) -> BatchStream:
        task, plan = context.current(), self._reader.plan
        epochs, seed = _or(epochs, settings.epochs), _or(seed, settings.seed)
        _check_count("batch_size", batch_size)
        _check_count("epochs", 1 if epochs is None else epochs)
        self._room *= epochs != 1
        inputs = inputs_of(task)
        task.splits.declare_input(len(inputs), plan.fingerprint, len(plan.splits), epochs, seed)
        inputs.append(BatchStream(task, len(inputs), self._read, batch_size, seed, buffer_bytes(len(plan.splits))))
        inputs[-1].features = self.features
        inputs[-1].skips = skip_counter.SkipCounter(task, len(inputs) - 1) if self._reader.skip_bad else None
        return inputs[-1]

    def _read(self, split: int, start: int) -> Iterator[Chunk]:
        if start == 0 and split in self._cache:
            yield from self._cache[split]
            return
        kept: list[Chunk] = []
        for chunk in self._reader.read(split, start):
            if start == 0 and self._room > 0:
                self._room -= size_of(chunk.columns)
                kept.append(chunk)
            yield chunk
        if start == 0 and self._room > 0:
            self._cache[split] = kept


def _or(given: T | None, flag: T) -> T:
    return flag if given is None else given


def _check_count(name: str, value: int) -> None:
    if value < 1:
        raise UsageError(f"{name} must be 1 or more, not {value}")


def open_data(
    path: Paths | None = None,
    features: Mapping[str, Feature] | None = None,
    *,
    eval_data: Paths | None = None,
    skip_bad_records: bool | None = None,
    options: ReadOptions | None = None,
    where: str | Sequence[str] | None = None,
    columns: Sequence[str] | None = None,
    require_success: bool | None = None,
) -> tuple[Dataset, Dataset | None]:
    """The training data under `path` (by default `--data_dir`), and the test data if there is any.

    Without `features`, they are inferred from the first records. The keywords default to the training flags; an empty
    list for `where` or `columns` takes everything.
    """
    if path is None and FLAGS.data_dir is None:
        raise UsageError("this job needs --data_dir")
    train, test = _plans(FLAGS.data_dir if path is None else path, eval_data, where, require_success)
    how: dict[str, Any] = {"skip_bad": _skips_bad(skip_bad_records), "options": options}
    columns = _or(columns, settings.columns)
    reader = Reader(train, features, columns=columns, **how)
    # A partition column that tells the parts apart may be absent from a test set that lives elsewhere.
    wanted = {
        n: f for n, f in reader.features.items() if features or n not in reader.partition_columns or _has(test, n)
    }
    return Dataset(reader), Dataset(
        Reader(test, wanted, columns=columns if features else None, **how)
    ) if test else None


def _skips_bad(given: bool | None) -> bool:
    if given is None and not settings.skip_bad_records:
        refuse("that needs --skip_bad_records", "max_skipped_share")
    return _or(given, settings.skip_bad_records)


def _has(plan: Plan | None, partition: str) -> bool:
    return plan is not None and any(partition in dict(file.partition) for file in plan.files)


def open_mnist(path: Paths | None = None, *, options: ReadOptions | None = None) -> tuple[Dataset, Dataset | None]:
    """Like `open_data`, for MNIST in any usual form, as `image_raw` (784 of uint8) and `label`.

    A `path` of None is the sample of 5,000 digits that comes with this package.
    """
    refuse("it finds MNIST's image and label by itself", "columns")
    train, test = _plans(mnist.SAMPLE if path is None else path)
    skip_bad = _skips_bad(None)
    first = Dataset(mnist.MnistReader(train, skip_bad=skip_bad, options=options))
    return first, Dataset(mnist.MnistReader(test, skip_bad=skip_bad, options=options)) if test else None


def _plans(
    path: Paths, eval_data: Paths | None = None, where: Paths | None = None, require_success: bool | None = None
) -> tuple[Plan, Plan | None]:
    task = context.current()

    def qualified(paths: Paths) -> list[str]:
        return [storage.qualify(each, task.run_info.on_cluster) for each in split_list(paths)]

    eval_data = _or(eval_data, settings.eval_data)
    train_paths, test_paths = qualified(path), None if eval_data is None else qualified(eval_data)
    selection = Selection.parse(_or(where, settings.where), _or(require_success, settings.require_success))

    def listing() -> list[list[DataFile]]:
        parts = find_parts(train_paths, test_paths, selection)
        return [parts.train, parts.test]

    train, *test = agreed_plans(task, repr((train_paths, test_paths)) + selection.where, listing)
    return train, test[0] if test else None


def agreed_plans(task: context.TaskContext, key: str, listing: Callable[[], list[list[DataFile]]]) -> list[Plan]:
    """A plan for each list that has files. One worker lists them for all, and for the whole run."""

    def agreed() -> list[str] | None:
        if (texts := task.shared.set_if_absent(key, None)) is None and task.shared.lock(key):
            try:
                if (texts := task.shared.set_if_absent(key, None)) is None:  # or the last holder has just finished
                    plans = [make_plan(files) for files in listing() if files]
                    task.shared.set_if_absent(INPUTS_PREFIX + key, sizes_of(f for plan in plans for f in plan.files))
                    offer = [base64.b64encode(plan.to_bytes()).decode() for plan in plans]
                    texts = task.shared.set_if_absent(key, offer)
            finally:
                task.shared.unlock(key)
        return texts

    # The storage's deadlines bound the listing, and the supervisor's a worker that is lost in it.
    texts = wait_for("another worker to list the data", agreed, math.inf, every=0.05 + task.index / 1000)
    return [Plan.from_bytes(base64.b64decode(text)) for text in texts]
