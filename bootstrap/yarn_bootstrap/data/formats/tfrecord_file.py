"""Cuts a TFRecord file into splits, and reads a split as blocks."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from yarn_bootstrap.data.blocks import (
    Block,
    Cells,
    Damage,
    Decoded,
    Place,
    ReadOptions,
    Unreadable,
    Wanted,
    object_array,
)
from yarn_bootstrap.data.files import Split, even_splits
from yarn_bootstrap.data.formats import examples, tfrecord
from yarn_bootstrap.data.formats.fast_examples import ExampleDecoder
from yarn_bootstrap.data.formats.source import Source
from yarn_bootstrap.errors import DataError

SAMPLED_RECORDS = 200


def cut(source: Source, target: int, searched: int | None) -> list[Split]:
    if searched:
        return even_splits(source.size, source.size // searched)
    splits, start, first = [], 0, 0
    for record, offset in enumerate(tfrecord.walk(source.stream, 0, source.size)):
        if offset - start >= target and offset < source.size:
            splits.append(Split(0, start, offset, first))
            start, first = offset, record
    return [*splits, Split(0, start, source.size, first)]


def scanner(options: ReadOptions, wanted: Wanted) -> Callable[[Source, Split], Iterator[Block | Damage]]:
    return _Scanner(options, wanted).blocks


class _Scanner:
    def __init__(self, options: ReadOptions, wanted: Wanted = None) -> None:
        self._options, self._wanted = options, wanted
        self._decode_examples: Callable[[list[bytes]], Decoded] = (
            ExampleDecoder(wanted) if wanted else functools.partial(examples.decode, wanted=wanted)
        )
        self._searched: dict[tuple[str, int], int] = {}

    def blocks(self, source: Source, split: Split) -> Iterator[Block | Damage]:
        start, end, before = split.start, split.end, split.first
        if before is None and not source.codec:
            start, end = self._boundary(source, start), self._boundary(source, end)
        origin = Place(1 + (before or 0), start, note=source.note)
        if start and before is None:
            origin = replace(origin, note=f", counting records from byte {start:,}")
        while origin.offset < end:
            place = origin
            try:
                for run in tfrecord.read_runs(source.pieces(origin.offset, end), origin.offset):
                    block = Block(
                        len(run.payloads),
                        functools.partial(self._decode, run),
                        functools.partial(_place_in, run, place),
                        run.payloads,
                    )
                    yield block
                    place = block.place(block.rows)
                return
            except Unreadable as error:
                cause = source.blame(error)
            if source.codec:
                before = (place.record or 1) - 1
                yield Damage(place, cause, estimate=source.records_after(before, place.offset, cause))
                return
            _refuse_false_boundary(source, place, end)
            resume = self._resume(source, place.offset, end)
            cause += f" The {resume - place.offset:,} bytes from there cannot be read."
            yield Damage(place, cause, estimate=_records_between(source, place.offset, resume))
            origin = Place(1, resume, note=f", counting records from byte {resume:,}")

    @staticmethod
    def _resume(source: Source, damage: int, end: int) -> int:
        if (claimed := _claimed_end(source, damage)) > damage:
            return min(claimed, end)  # the header is sound, so the record is cut off or too long
        return min(tfrecord.search(source.stream, damage + 1, source.size), end)

    def _boundary(self, source: Source, offset: int) -> int:
        key = (source.file.uri, offset)
        if offset and key not in self._searched:
            self._searched[key] = tfrecord.search(source.stream, offset, source.size)
        return offset and self._searched[key]

    def _decode(self, run: tfrecord.Run) -> Decoded:
        corrupt = dict.fromkeys(run.corrupt_rows(), "The checksum of the record's content is wrong.")
        sound = [b"" if row in corrupt else data for row, data in enumerate(run.payloads)] if corrupt else run.payloads
        if self._is_raw(sound):
            decoded = Decoded({examples.RAW_FEATURE: Cells.scalars(object_array(sound))})
        else:
            decoded = self._decode_examples(sound)
        decoded.bad |= corrupt
        return decoded

    def _is_raw(self, payloads: list[bytes]) -> bool:
        if self._options.raw:
            return True
        if self._wanted is None:
            may_be = not {b"", examples.NO_FEATURES}.issuperset(payloads)
        else:
            may_be = examples.RAW_FEATURE in self._wanted
        return may_be and not any(map(examples.is_example, payloads))


def _place_in(run: tfrecord.Run, first: Place, row: int) -> Place:
    return replace(first.after(row), offset=run.offset_of(row))


def _records_between(source: Source, damage: int, resume: int) -> int:
    """By the sizes of the sound records after them and at the file's start, unless the header tells of just one."""
    source.seek(damage)
    header, alone = (
        source.read(tfrecord.HEADER_BYTES),
        max(0, resume - damage - tfrecord.FRAME_BYTES).to_bytes(8, "little"),
    )
    if header[:8] == alone or any(tfrecord.length_in(each) is not None for each in (header, alone + header[8:])):
        return 1
    walks = (itertools.islice(tfrecord.walk(source.stream, at, source.size), SAMPLED_RECORDS) for at in (resume, 0))
    sizes = [end - start for walk in walks for start, end in itertools.pairwise(walk)]
    return round((resume - damage) * len(sizes) / sum(sizes)) if sizes else 0


def _claimed_end(source: Source, offset: int) -> int:
    source.seek(offset)
    length = tfrecord.length_in(source.read(tfrecord.HEADER_BYTES))
    return offset if length is None else offset + length + tfrecord.FRAME_BYTES


def _refuse_false_boundary(source: Source, place: Place, end: int) -> None:
    """Stop if a true record runs over the place where the next split starts. Skipping would not make that right."""
    if end < min(_claimed_end(source, place.offset), source.size):
        raise DataError(
            f"cannot share {source.file.uri} between workers\n"
            f"  The payload of {place} holds TFRecords itself, and at byte {end:,} they pass for the file's own.\n"
            "  A compressed file is never cut: yarn-bootstrap data convert SRC DEST --compression gzip"
        )
