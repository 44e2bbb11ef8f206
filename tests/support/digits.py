"""The shipped MNIST sample in other forms."""

from support import records
from yarn_bootstrap.data.mnist import SAMPLE, MnistReader
from yarn_bootstrap.data.splits import make_plan
from yarn_bootstrap.data.tables.directory import find_parts


def write_sample_as_idx(folder):
    parts = find_parts([SAMPLE])
    for name, files in (("train", parts.train), ("t10k", parts.test)):
        columns = records.read_all(MnistReader(make_plan(files)))
        records.write_idx(f"{folder}/{name}-images-idx3-ubyte", columns["image_raw"].reshape(-1, 28, 28))
        records.write_idx(f"{folder}/{name}-labels-idx1-ubyte", columns["label"])
