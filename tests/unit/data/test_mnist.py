import numpy as np
import pyarrow as pa
import pytest

from support.records import digits, png, read_all, write_csv, write_idx, write_mnist, write_parquet, write_tfrecords
from yarn_bootstrap.data.mnist import SAMPLE, MnistReader
from yarn_bootstrap.data.splits import make_plan
from yarn_bootstrap.data.tables.directory import find_parts
from yarn_bootstrap.errors import DataError

IMAGES, LABELS = digits(60)
LABELS = np.sort(LABELS)
PIXEL_NAMES = [f"pixel{index}" for index in range(784)]


def read(path, **settings):
    return read_all(MnistReader(make_plan(find_parts(str(path)).train), **settings))


def records(make):
    return lambda root: write_tfrecords(root / "a", [make(x, int(y)) for x, y in zip(IMAGES, LABELS, strict=True)])


def idx(codec, suffix):
    def write_both(root):
        write_idx(root / f"train-images-idx3-ubyte{suffix}", IMAGES.reshape(-1, 28, 28), codec)
        write_idx(root / f"train-labels-idx1-ubyte{suffix}", LABELS, codec)

    return write_both


SCHEMAS = {
    "classic": records(lambda x, y: {"image_raw": x.tobytes(), "label": y, "height": 28, "width": 28}),
    "tutorial": records(lambda x, y: {"image_raw": (x / 255).astype("f4").tobytes(), "label": y, "pixels": 784}),
    "float bytes to 255": records(lambda x, y: {"image_raw": x.astype("f4").tobytes(), "label": y}),
    "int64 bytes": records(lambda x, y: {"image_raw": x.astype("i8").tobytes(), "label": y}),
    "float list": records(lambda x, y: {"image_raw": x / 255, "label": float(y)}),
    "tfds": records(lambda x, y: {"image": png(x), "label": y}),
    "slim": records(lambda x, y: {"image/encoded": png(x), "image/format": "png", "image/class/label": y}),
    "tensorflowonspark": records(lambda x, y: {"image": x, "label": y}),
    "one-hot": records(lambda x, y: {"image": x, "label": np.eye(10, dtype=int)[y]}),
    "dataframe": lambda root: write_parquet(root / "a", {"digit_image": list(IMAGES / 255), "label": LABELS * 1.0}),
    "signed bytes": lambda root: write_parquet(
        root / "a", {"image": pa.array(list(IMAGES.view("i1"))), "label": LABELS}
    ),
    "by label": lambda root: [
        write_parquet(root / f"label={y}/a", {"image": IMAGES[y == LABELS].tolist()}) for y in range(10)
    ],
    "csv header": lambda root: write_csv(root / "a", [["label", *PIXEL_NAMES], *np.c_[LABELS, IMAGES]], "gzip"),
    "csv header, label last": lambda root: write_csv(root / "a", [[*range(784), "Label"], *np.c_[IMAGES, LABELS]]),
    "csv label first": lambda root: write_csv(root / "a", np.c_[LABELS, IMAGES]),
    "csv label last": lambda root: write_csv(root / "a", np.c_[IMAGES, LABELS]),
    "csv fractions": lambda root: write_csv(root / "a", np.c_[LABELS, IMAGES / 255].round(4)),
    "idx": idx(None, ""),
    "idx gzip": idx("gzip", ".gz"),
}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_schema_gives_the_same_pixels_and_labels(tmp_path, schema):
    SCHEMAS[schema](tmp_path)
    columns = read(tmp_path)
    np.testing.assert_array_equal(columns["image_raw"], IMAGES, strict=True)
    np.testing.assert_array_equal(columns["label"], LABELS, strict=True)


def test_the_label_column_is_found_past_a_file_of_zeros(tmp_path):
    write_csv(tmp_path / "a", np.c_[IMAGES[:6], LABELS[:6]])
    with pytest.raises(DataError, match="first column or the last"):
        read(tmp_path)
    write_csv(tmp_path / "b", np.c_[IMAGES[6:9], LABELS[6:9]])
    np.testing.assert_array_equal(read(tmp_path)["image_raw"], IMAGES[:9])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"image_raw": bytes(783), "label": 1}, "783 bytes"),
        ({"image_raw": bytes(784), "label": 10}, "is 10, and a label is from 0 to 9"),
        ({"image_raw": bytes(784), "label": [1] * 10}, "one-hot"),
        ({"image_raw": bytes(784)}, "'label' is missing"),
        ({"label": 1}, "'image_raw' is missing"),
        ({"image_raw": png(np.zeros(16, "u1"), 4), "label": 1}, "4 by 4"),
        ({"image_raw": png(IMAGES[0])[:200], "label": 1}, "damaged picture"),
        ({"image_raw": np.full(784, -0.5, "f4").tobytes(), "label": 1}, "neither from 0 to 255"),
    ],
)
def test_a_bad_digit_is_named_or_skipped(tmp_path, record, cause):
    write_tfrecords(tmp_path / "a", [{"image_raw": IMAGES[0].tobytes(), "label": 3}, record])
    with pytest.raises(DataError, match=f"record 2 .*{cause}"):
        read(tmp_path)
    assert read(tmp_path, skip_bad=True)["label"].tolist() == [3]


def test_other_data_is_refused_with_its_features(tmp_path):
    with pytest.raises(DataError, match=r"(?s)as MNIST.*clicks \(int64"):
        read(write_tfrecords(tmp_path / "a", [{"clicks": 1, "label": 0}]))


def test_pixels_that_start_like_a_picture_are_still_pixels(tmp_path):
    images = np.full((2, 784), [[0x89], [0xFF]], np.uint8)
    np.testing.assert_array_equal(read(write_mnist(tmp_path / "a", images, [1, 2]))["image_raw"], images)


def test_the_sample():
    parts = find_parts(SAMPLE)
    train, test = MnistReader(make_plan(parts.train)), read_all(MnistReader(make_plan(parts.test)))
    shards = [np.concatenate([chunk.columns["label"] for chunk in train.read(split)]) for split in range(8)]
    assert [np.bincount(labels).tolist() for labels in shards] == [[50] * 10] * 8
    assert np.bincount(test["label"]).tolist() == [100] * 10
    assert (read_all(train)["image_raw"].sum(), test["image_raw"].sum()) == (104_848_804, 26_418_298)
