"""The table of formats, and how a file's format and codec are told from its content."""

import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, cast

from yarn_bootstrap import storage
from yarn_bootstrap.data.blocks import Block, Damage, ReadOptions, Unreadable, Wanted
from yarn_bootstrap.data.files import DataFile, Split
from yarn_bootstrap.data.formats import compression, idx, tfrecord
from yarn_bootstrap.data.formats.source import HEAD_BYTES, Source

Scan = Callable[[Source, Split], Iterator[Block | Damage]]
_OTHER_FORMATS = {
    rb"SEQ[\x01-\x06]": "a Hadoop SequenceFile",
    rb"RCF\x01": "a Hive RCFile",
    rb"PK\x03\x04": "a zip archive, such as an Excel workbook",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x89LZO": "compressed with LZO",
    rb"\xff\x06\x00\x00sNaPpY": "in snappy's framing format, not in Hadoop's",
    rb"\x1f\x8b\x08": "compressed twice",
    rb"\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"\x89PNG|\xff\xd8\xff": "an image",
    rb"ARROW1": "an Arrow file",
    rb"PARE.*\x00": "an encrypted Parquet file",
    rb".{257}ustar[ \x00]": "a tar archive",
    rb"\s*(\[\s*)?\{\s*\"": "JSON",
    rb"\s*<(\?xml|!DOCTYPE|!doctype|html)": "XML or HTML",
    rb"version https://git-lfs": "a Git LFS pointer",
}
_MAGICS = [b"PAR1", b"ORC", b"Obj\x01", b"\xff\xfe", b"\xfe\xff", *_OTHER_FORMATS]


class Reading(Protocol):
    """What each format's module has."""

    def cut(self, source: Source, target: int, searched: int | None) -> list[Split]:
        """An uncompressed file's splits of about `target` bytes, or none if it has to be read whole.

        With `searched`, there is too much data to read it through for that. Boundaries that a reader has to search
        for must then be so many bytes apart.
        """

    def scanner(self, options: ReadOptions, wanted: Wanted) -> Scan:
        """It serves many files and threads."""


class Format(NamedTuple):
    name: str
    detect: Callable[[bytes], Any]  # from the first bytes, after decompression
    module: str  # imported on first use, since that is slow for some
    seeks: bool = False

    @property
    def reading(self) -> Reading:
        return cast(Reading, importlib.import_module(f"{__package__}.{self.module}"))


def _is_text(head: bytes) -> bool:
    return b"\0" not in head or bool(re.match(rb"[\t -~]{4,}\r?\n|\xff\xfe|\xfe\xff", head))


FORMATS = (
    TFRECORD := Format(
        "TFRecord", lambda head: tfrecord.length_in(head[: tfrecord.HEADER_BYTES]) is not None, "tfrecord_file"
    ),
    Format("Parquet", re.compile(rb"PAR1([\x00-\x1f]|.{0,3}\x00)", re.S).match, "columnar", seeks=True),
    Format("ORC", re.compile(rb"ORC.*[\x00\x02-\x08]", re.S).match, "columnar", seeks=True),
    Format("Avro", re.compile(rb"Obj\x01").match, "avro", seeks=True),
    IDX := Format("IDX", lambda head: idx.size_of(head) is not None, "idx"),
    TEXT := Format("text", _is_text, "text"),
)
HIVE_TEXT = Format("Hive text", _is_text, "hive_text")  # of a table whose metastore says how to read it


def identify(source: Source) -> Format | None:
    """Set the source's `codec` and `kind`. Returns None for a file with no content, and raises Unreadable."""
    head = source.read_head()
    if not TFRECORD.detect(head) and idx.size_of(head) != source.size:
        source.codec = compression.codec_of(head)
    if source.codec == "hadoop" and any(re.match(magic, head, re.S) for magic in _MAGICS):
        source.codec = None  # Hadoop's blocks have no magic, so anything that has one comes first
    if source.codec:
        try:
            head = _decompressed_head(source)
        except Unreadable:
            if not IDX.detect(head) or source.file.labels is None:
                raise
            source.codec = None  # the header of a cut-off IDX file can pass for that of a Hadoop block
    if not head:
        return None
    found = (
        _format_of(head, is_named_tfrecord=".tfrecord" in storage.name(source.file.uri).lower())
        if not source.file.table
        else _in_table(head, bool(source.file.table.text_format))
    )
    if found.seeks and source.codec:
        raise Unreadable(f"It is {found.name} inside {source.codec}, which allows no seeking. Decompress it.")
    source.kind = found.name
    return found


def _decompressed_head(source: Source) -> bytes:
    head = b""
    try:
        for piece in source.pieces():
            head += piece[:HEAD_BYTES]
            if len(head) >= HEAD_BYTES:
                break
    except Unreadable as error:
        source.blame(error)
        if len(head) < tfrecord.HEADER_BYTES:
            raise  # otherwise the reader meets it again, and can say at which record
    return head


def _in_table(head: bytes, is_text: bool) -> Format:
    found = next((each for each in FORMATS if each.seeks and each.detect(head)), None)
    if is_text == bool(found):
        raise Unreadable(
            f"It is {found.name if found else 'no Parquet, ORC or Avro file'}, unlike what its table says."
        )
    return found or HIVE_TEXT


def _format_of(head: bytes, is_named_tfrecord: bool) -> Format:
    found = next((each for each in FORMATS if each.detect(head)), None)
    if found and found is not TEXT:
        return found
    for pattern, kind in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.S):
            raise Unreadable(
                f"It is {kind}. The formats read are TFRecord, Parquet, ORC, Avro, CSV, Hive text and IDX."
            )
    if found and not is_named_tfrecord:
        return found
    if found and len(head) >= 4:
        raise Unreadable("It is CSV or other text, though named like a TFRecord file. Rename or remove it.")
    if head[4:8] == bytes(4) or len(head) < 8 or is_named_tfrecord:
        return TFRECORD  # with its first header damaged
    raise Unreadable(
        f"It starts with {head[:12].hex(' ')}, which is no TFRecord, Parquet, ORC, Avro, text or IDX file."
    )


def is_empty(file: DataFile) -> bool:
    if not file.size:
        return True
    with Source(file) as source:
        try:
            return identify(source) is None
        except Unreadable:
            return False  # the reader says what is wrong with it
