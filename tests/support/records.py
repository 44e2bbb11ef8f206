"""Writers of test data in every form. They share no code with the readers that they test."""

import bz2
import gzip
import io
import struct
import zlib
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa

CODECS = [None, "gzip", "zlib", "snappy", "lz4", "bzip2", "zstd"]


def _varint(number):
    number &= 2**64 - 1
    out = bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _feature(value):
    values = np.ravel(value).tolist() if isinstance(value, np.ndarray | np.generic) else value
    values = values if isinstance(values, list | tuple) else [values]
    if values and isinstance(values[0], bytes | str):
        return _field(1, b"".join(_field(1, v if isinstance(v, bytes) else v.encode()) for v in values))
    if values and isinstance(values[0], float):
        return _field(2, _field(1, struct.pack(f"<{len(values)}f", *values)))
    return _field(3, _field(1, b"".join(map(_varint, values))) if values else b"")


def _map(entries):
    return b"".join(_field(1, _field(1, name.encode()) + _field(2, value)) for name, value in entries)


def example(features=(), **more):
    """A serialized tf.train.Example. A value is an int, float, bytes or str, or a list of them; None is left out."""
    features = dict(features, **more)
    return _field(1, _map((name, _feature(value)) for name, value in features.items() if value is not None))


def sequence_example(context, lists):
    steps = ((name, b"".join(_field(1, _feature(step)) for step in value)) for name, value in lists.items())
    return example(context) + _field(2, _map(steps))


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def header(length):
    return struct.pack("<Q", length) + masked_crc(struct.pack("<Q", length))


def framed(payloads):
    return b"".join(header(len(payload)) + payload + masked_crc(payload) for payload in payloads)


def hadoop_blocks(data, codec, block=60_000, chunk=25_000):
    out = []
    for start in range(0, len(data), block):
        content = data[start : start + block]
        out.append(struct.pack(">I", len(content)))
        for at in range(0, len(content), chunk):
            packed = pa.compress(content[at : at + chunk], {"lz4": "lz4_raw"}.get(codec, codec), asbytes=True)
            out += [struct.pack(">I", len(packed)), packed]
    return b"".join(out) or bytes(4)


def compress(data, codec):
    """Compress as Hadoop's codec of that name does."""
    if codec in ("snappy", "lz4"):
        return hadoop_blocks(data, codec)
    if codec == "zstd":
        return pa.compress(data, "zstd", asbytes=True)
    return {None: bytes, "gzip": gzip.compress, "zlib": zlib.compress, "bzip2": bz2.compress}[codec](data)


def write(path, data):
    """Write bytes or text to a local path or a URI, and return that as a string."""
    data = data.encode() if isinstance(data, str) else data
    if "://" in str(path):
        from yarn_bootstrap import storage

        storage.write_bytes(path, data, overwrite=True)
    else:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_bytes(data)
    return str(path)


def write_tfrecords(path, records, codec=None):
    """Each record is a dict of features, or a payload."""
    return write(path, compress(framed(r if isinstance(r, bytes) else example(r) for r in records), codec))


def write_ids(path, ids, codec=None, padding=0):
    """Records with an int64 `id`, and `padding` bytes in `pad` if that is not 0."""
    return write_tfrecords(path, ({"id": int(i), "pad": b"x" * padding or None} for i in ids), codec)


def write_parquet(path, columns, **options):
    import pyarrow.parquet

    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pa.table(columns), buffer, **options)
    return write(path, buffer.getvalue())


def write_orc(path, columns, **options):
    import pyarrow.orc

    buffer = pa.BufferOutputStream()
    pyarrow.orc.write_table(pa.table(columns), buffer, **options)
    return write(path, buffer.getvalue().to_pybytes())


def write_csv(path, rows, codec=None, delimiter=","):
    return write(path, compress("".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode(), codec))


def write_idx(path, array, codec=None):
    head = bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape)
    return write(path, compress(head + array.astype(np.uint8).tobytes(), codec))


def png(pixels, side=28):
    from PIL import Image

    buffer = io.BytesIO()
    Image.fromarray(pixels.reshape(side, side)).save(buffer, "PNG")
    return buffer.getvalue()


def digits(count, seed=0):
    """Random images with blank corners, as uint8 [count, 784], and labels that go round from 0 to 9."""
    images = np.random.default_rng(seed).integers(0, 256, (count, 784), dtype=np.uint8)
    images[:, :30] = images[:, -30:] = 0
    return images, np.arange(count) % 10


def write_mnist(path, images, labels, codec=None):
    records = ({"image_raw": image.tobytes(), "label": int(n)} for image, n in zip(images, labels, strict=True))
    return write_tfrecords(path, records, codec)


def read_all(reader):
    """Every split of a Reader in order, as one array a feature."""
    chunks = [chunk for split in range(len(reader.plan.splits)) for chunk in reader.read(split)]
    return {name: np.concatenate([chunk.columns[name] for chunk in chunks]) for name in reader.features}


def open_reader(path, features=None, **settings):
    from yarn_bootstrap.data.reader import Reader
    from yarn_bootstrap.data.splits import make_plan
    from yarn_bootstrap.data.tables.directory import find_parts

    return Reader(make_plan(find_parts(str(path)).train), features, **settings)


def read_lists(path, features=None, **settings):
    """The training part of a path, as one plain list a feature."""
    columns = read_all(open_reader(path, features, **settings))
    return {name: [v.tolist() if hasattr(v, "tolist") else v for v in column] for name, column in columns.items()}
