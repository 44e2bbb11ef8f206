import gzip
import io
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest

from support.records import (
    CODECS,
    compress,
    example,
    framed,
    header,
    open_reader,
    read_all,
    read_lists,
    sequence_example,
    write,
    write_ids,
    write_orc,
    write_parquet,
    write_tfrecords,
)
from yarn_bootstrap import storage
from yarn_bootstrap.data.blocks import ReadOptions
from yarn_bootstrap.data.features import Feature
from yarn_bootstrap.data.formats import examples
from yarn_bootstrap.errors import DataError, StorageUnavailable, UsageError


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_is_told_by_content(tmp_path, codec):
    blobs = [b"", random.Random(0).randbytes(300_000), bytes(400_000), b"end"]
    path = write_tfrecords(tmp_path / "misleading.bz2", [{"blob": blob} for blob in blobs], codec)
    assert read_lists(path) == {"blob": blobs}


@pytest.mark.parametrize("codec", ["gzip", "bzip2", "zstd"])
def test_several_streams_in_one_file(tmp_path, codec):
    data = framed(example(id=i) for i in range(100))
    path = write(tmp_path / "part-r-00000", b"".join(compress(part, codec) for part in (data[:999], b"", data[999:])))
    assert read_lists(path) == {"id": list(range(100))}


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78, 0x0178, 0x030800])
def test_a_plain_file_may_start_like_a_codec(tmp_path, length):
    assert read_lists(write_tfrecords(tmp_path / "a", [b"\xff" * length])) == {"record": [b"\xff" * length]}


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"label,x\n1,2\n", "CSV"),
        (gzip.compress(b"label,x\n1,2\n", mtime=0), "CSV"),
        (b'{"label": 1}\n', "JSON"),
        (b"Obj\x01\x04\x14avro", "Avro"),
        (b"SEQ\x06\x19org.apache", "SequenceFile"),
    ],
)
def test_other_formats_are_named_for_what_they_are(tmp_path, content, named):
    with pytest.raises(DataError, match=f"(?s)a.tfrecord.*{named}"):
        open_reader(write(tmp_path / "a.tfrecord", content))


def test_features_are_inferred(tmp_path):
    records = [
        sequence_example({"n": 1, "pair": [0.5, 1.5], "tags": ["a"]}, {"steps": [[1, 2]], "words": ["x", "y"]}),
        sequence_example(
            {"n": -(2**63), "pair": [2.5, 3.5], "tags": ["b", "c"]}, {"steps": [[3, 4], [5, 6]], "words": []}
        ),
    ]
    path = write_tfrecords(tmp_path / "a", records)
    assert open_reader(path).features == {
        "n": Feature("int64"),
        "pair": Feature("float32", [2]),
        "steps": Feature("int64", [None, 2]),
        "tags": Feature("bytes", [None]),
        "words": Feature("string", [None]),
    }
    assert read_lists(path) == {
        "n": [1, -(2**63)],
        "pair": [[0.5, 1.5], [2.5, 3.5]],
        "steps": [[[1, 2]], [[3, 4], [5, 6]]],
        "tags": [[b"a"], [b"b", b"c"]],
        "words": [[b"x", b"y"], []],
    }


def test_raw_payloads(tmp_path):
    assert read_lists(write_tfrecords(tmp_path / "a", [b"\n\x04chr1\x10\n", b""])) == {
        "record": [b"\n\x04chr1\x10\n", b""]
    }
    path = write_ids(tmp_path / "b", [5])
    assert read_lists(path, options=ReadOptions(raw=True)) == {"record": [example(id=5)]}


def test_declared_features_cast_reshape_and_fill(tmp_path):
    write_tfrecords(tmp_path / "k=3/a", [{"m": [1, 2, 3, 4], "s": "x", "v": [1.0, 2.0], "unused": 1}, {"m": []}])
    write_tfrecords(tmp_path / "k=__HIVE_DEFAULT_PARTITION__/a", [{"s": ""}])
    features = {
        "m": Feature("float32", [2, 2], default=9),
        "s": Feature(bytes, default="?"),
        "v": Feature(np.int32, [None]),
        "k": Feature("int64", default=-1),
    }
    assert read_lists(tmp_path, features) == {
        "m": [[[1, 2], [3, 4]], [[9, 9], [9, 9]], [[9, 9], [9, 9]]],
        "s": [b"x", b"?", b""],
        "v": [[1, 2], [], []],
        "k": [3, 3, -1],
    }
    assert read_all(open_reader(tmp_path, features))["m"].dtype == np.float32


@pytest.mark.parametrize(
    "arguments",
    [
        ("text",),
        (None,),
        ("int64", [2, None]),
        ("int64", [0]),
        ("int64", [], 0.5),
        ("uint8", [], 300),
        ("bytes", [], 1),
        ("int64", [2], [1, 2, 3]),
    ],
)
def test_a_wrong_declaration_is_refused(arguments):
    with pytest.raises(UsageError, match="feature"):
        Feature(*arguments)


GOOD = framed([example(x=[1, 2])])
BAD = {
    "content is wrong": GOOD[:-6] + b"\x07" + GOOD[-5:],
    "length is wrong": b"\x01" + GOOD[1:],
    "not a tf.train.Example": framed([b"\xff\xff"]),
    "'x' is missing": framed([example(y=1)]),
    r"'x' has 3 values, which does not fit its shape \[2\]": framed([example(x=[1, 2, 3])]),
    "'x' holds bytes": framed([example(x=["a", "b"])]),
    "'x' holds 0.5": framed([example(x=[0.5, 1.0])]),
    "'x' holds 256": framed([example(x=[1, 256])]),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_record_is_named_or_skipped_and_counted(tmp_path, caplog, cause):
    path = write(tmp_path / "a", GOOD * 2000 + BAD[cause] + GOOD * 5)
    features = {"x": Feature("uint8", [2])}
    with pytest.raises(
        DataError, match=rf"cannot read {path}\n  At record 2,001 \(byte {2000 * len(GOOD):,}\).*{cause}"
    ):
        read_lists(path, features)
    reader = open_reader(path, features, skip_bad=True)
    chunks = [chunk for split in range(len(reader.plan.splits)) for chunk in reader.read(split)]
    assert (sum(chunk.rows for chunk in chunks), sum(chunk.skipped for chunk in chunks)) == (2005, 1)
    assert read_all(reader)["x"].tolist() == [[1, 2]] * 2005
    assert "skipping record 2,001" in caplog.text


def test_a_position_counts_skipped_records(tmp_path):
    path = write_tfrecords(tmp_path / "a", [{"id": 0}, {"id": None}, {"id": 2}, {"id": 3}])
    reader = open_reader(path, skip_bad=True)
    assert [(c.columns["id"].tolist(), c.end, c.skipped) for c in reader.read(0, 1)] == [([2, 3], 4, 1)]
    assert [(c.columns["id"].tolist(), c.end, c.skipped) for c in reader.read(0, 2)] == [([2, 3], 4, 0)]


def test_a_missing_feature_lists_those_that_are_there(tmp_path):
    with pytest.raises(DataError, match=r"(?s)'lable' is missing.*features: image, label"):
        read_lists(write_tfrecords(tmp_path / "a", [{"image": b"", "label": 1}]), {"lable": Feature("int64")})


def test_a_stray_file_does_not_set_the_features(tmp_path):
    write(tmp_path / "a-notes.txt", "to do\n")
    write(tmp_path / "b-notes.txt", "n\n1\n")
    write_ids(tmp_path / "part-0", range(9))
    assert read_lists(tmp_path, skip_bad=True) == {"id": list(range(9))}


@pytest.mark.parametrize("codec", CODECS)
def test_a_cut_off_file_is_never_taken_for_a_whole_one(tmp_path, codec):
    data = compress(framed(example(id=i, pad=random.Random(i).randbytes(99)) for i in range(1500)), codec)
    for size in (len(data) - 1, len(data) // 2 + 1, 30):
        with pytest.raises(DataError, match=r"The file ends inside.*cut off"):
            read_lists(write(tmp_path / "a", data[:size]))


def gzip_bomb():
    packer = zlib.compressobj(1, wbits=31)
    return (
        packer.compress(header(1 << 30)) + b"".join(packer.compress(bytes(1 << 20)) for _ in range(64)) + packer.flush()
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: header(1 << 62) + bytes(100),
        gzip_bomb,
        lambda: struct.pack(">II", 2**31 - 1, 100) + bytes(100),
        lambda: gzip.compress(b"1," * (40 << 20), 1),
    ],
    ids=["record", "gzip", "block", "line"],
)
def test_input_past_a_limit_is_refused_in_little_memory(tmp_path, make):
    path = write(tmp_path / "a", make())
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match="limit"):
            read_lists(path)
        assert tracemalloc.get_traced_memory()[1] < 48 << 20
    finally:
        tracemalloc.stop()


def test_chunks_are_bounded(tmp_path):
    write_ids(tmp_path / "a", range(3000), "gzip")
    write_ids(tmp_path / "b", range(30), "gzip", padding=200_000)
    reader = open_reader(tmp_path, {"id": Feature("int64")})
    assert [[chunk.rows for chunk in reader.read(split)] for split in (0, 1)] == [[1024, 1024, 952], [6] * 5]


@pytest.mark.parametrize("form", [*CODECS, "parquet", "orc"])
def test_a_file_system_failure_is_not_skipped_as_bad_data(tmp_path, monkeypatch, form):
    columns = {"pad": [random.Random(i).randbytes(100) for i in range(200)]}
    if form in CODECS:
        write_tfrecords(tmp_path / "a", [{"pad": pad} for pad in columns["pad"]], form)
    else:
        {"parquet": write_parquet, "orc": write_orc}[form](tmp_path / "a", columns)
    reader = open_reader(tmp_path, skip_bad=True)

    class Failing(io.FileIO):
        def read(self, size):
            if self.tell():
                raise StorageUnavailable("no DataNode answers")
            return super().read(size)

    monkeypatch.setattr(storage, "open_input", Failing)
    with pytest.raises(StorageUnavailable, match="no DataNode answers"):
        read_all(reader)


def test_tensorflow_writes_and_parses_what_we_read(tmp_path, monkeypatch):
    import tensorflow as tf

    rng, expected = random.Random(0), {"n": [], "f": [], "tags": []}
    with tf.io.TFRecordWriter(str(tmp_path / "a"), "ZLIB") as writer:
        for row in range(5000):
            n, f, tags = rng.randrange(-(2**63), 2**63), rng.choice([[], [row / 4]]), [b"\0t\0"] * rng.randrange(3)
            record = tf.train.Example()
            record.features.feature["n"].int64_list.value.append(n)
            record.features.feature["f"].float_list.value.extend(f)
            record.features.feature["tags"].bytes_list.value.extend(tags)
            payload = record.SerializeToString()
            if row == 3500:  # what TensorFlow's parser of Examples would pass over
                payload += sequence_example({}, {"steps": [7]})
            writer.write(payload if row < 4999 else example(n="text"))
            for name, value in {"n": n, "f": (f or [-1.0])[0], "tags": tags}.items():
                expected[name] += [value] * (row < 4999)
    features = {"n": Feature(tf.int64), "f": Feature(tf.float64, default=-1), "tags": Feature(tf.string, [None])}
    features["steps"] = Feature(tf.int64, [None])
    reader, slow = open_reader(tmp_path / "a", features), []
    real = examples.decode
    monkeypatch.setattr(examples, "decode", lambda payloads, wanted: slow.append(1) or real(payloads, wanted))
    with pytest.raises(DataError, match=r"record 5,000 .* 'n' holds bytes"):
        read_all(reader)
    assert len(slow) == 3  # of five blocks: the first, the one with a feature list, and the bad one
    monkeypatch.undo()
    got = read_all(open_reader(tmp_path / "a", features, skip_bad=True))
    assert (got["n"].tolist(), got["f"].tolist()) == (expected["n"], expected["f"])
    assert [tags.tolist() for tags in got["tags"]] == expected["tags"]
    assert {row: steps.tolist() for row, steps in enumerate(got["steps"]) if len(steps)} == {3500: [7]}
