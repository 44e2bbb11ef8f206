"""What holds alike on local disk and on real HDFS."""

import errno
import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pyarrow
import pyarrow.parquet
import pytest

from yarn_bootstrap import storage

BLOCKS = random.Random(1).randbytes(5 * 2**20 + 17)


@pytest.fixture(params=["local", "file", "hdfs"])
def root(request, tmp_path):
    if request.param == "hdfs":
        return request.getfixturevalue("hdfs_dir")
    return ("file://" if request.param == "file" else "") + str(tmp_path)


def names(uri, recursive=False):
    return [entry.uri.removeprefix(uri + "/") for entry in storage.listdir(uri, recursive)]


@pytest.mark.parametrize("size", [0, 1, 2**20, len(BLOCKS)])
def test_bytes_come_back(root, size):
    uri = f"{root}/new/folders/file.gz"
    storage.write_bytes(uri, BLOCKS[:size])
    assert storage.read_bytes(uri) == BLOCKS[:size]
    entry = storage.stat(uri)
    assert (entry.uri, entry.size, entry.is_dir) == (uri, size, False)
    assert abs(entry.mtime - time.time()) < 120
    assert names(root, recursive=True) == ["new", "new/folders", "new/folders/file.gz"]


def test_a_written_file_keeps_its_time(root):
    # YARN refuses to localise a file whose time has changed since it was submitted.
    storage.write_bytes(f"{root}/file", b"x")
    before = storage.stat(f"{root}/file")
    time.sleep(0.8)
    assert storage.stat(f"{root}/file") == before


def test_odd_names_are_kept(root):
    odd = sorted(["a b", "50%20", "q?x#y", "day=1", "é雪", "[*]"])
    for name in odd:
        storage.write_bytes(storage.join(root, name), name.encode())
    assert [storage.read_bytes(entry.uri).decode() for entry in storage.listdir(root)] == odd


def test_reads_anywhere_even_past_the_end(root):
    storage.write_bytes(f"{root}/file", BLOCKS)
    choose = random.Random(2)
    with storage.open_input(f"{root}/file") as file:
        assert file.size() == len(BLOCKS)
        for offset in [choose.randrange(len(BLOCKS)) for _ in range(10)] + [len(BLOCKS) - 1, len(BLOCKS)]:
            size = choose.randrange(2, 2**21)
            file.seek(offset)
            assert file.read(size) == BLOCKS[offset : offset + size]
        assert file.read_at(10, len(BLOCKS) + 5) == b""


def test_overwrites_only_when_asked(root):
    storage.write_bytes(f"{root}/file", b"first")
    with pytest.raises(FileExistsError, match=f"{root}/file"):
        storage.write_bytes(f"{root}/file", b"second")
    assert storage.read_bytes(f"{root}/file") == b"first"
    storage.write_bytes(f"{root}/file", b"third", overwrite=True)
    assert storage.read_bytes(f"{root}/file") == b"third"


def test_one_of_many_writers_wins(root):
    def claim(number):
        try:
            storage.write_bytes(f"{root}/lock", bytes([number]))
        except FileExistsError:
            return None
        return bytes([number])

    with ThreadPoolExecutor(8) as pool:
        winners = list(filter(None, pool.map(claim, range(8))))
    assert winners == [storage.read_bytes(f"{root}/lock")]
    assert names(root) == ["lock"]


def test_upload_reports_progress_and_an_interrupted_one_leaves_nothing(root, tmp_path_factory):
    source = tmp_path_factory.mktemp("source") / "file"
    source.write_bytes(BLOCKS)

    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        storage.upload(str(source), f"{root}/file", progress=interrupt)
    assert names(root) == []
    pieces = []
    storage.upload(str(source), f"{root}/file", progress=pieces.append)
    assert len(pieces) > 1 and sum(pieces) == len(BLOCKS)
    assert storage.read_bytes(f"{root}/file") == BLOCKS


def test_rename(root):
    storage.write_bytes(f"{root}/a/file", b"a")
    storage.write_bytes(f"{root}/b", b"b")
    storage.makedirs(f"{root}/empty")
    for source, target in [("b", "a/file"), ("a", "empty")]:
        with pytest.raises(FileExistsError, match=f"{root}/{target}"):
            storage.rename(f"{root}/{source}", f"{root}/{target}")
    storage.rename(f"{root}/b", f"{root}/a/file", overwrite=True)
    storage.rename(f"{root}/a", f"{root}/c")
    assert names(root, recursive=True) == ["c", "c/file", "empty"]
    assert storage.read_bytes(f"{root}/c/file") == b"b"


def test_remove(root):
    storage.write_bytes(f"{root}/a/b/file", b"")
    with pytest.raises(OSError, match=f"{root}/a") as caught:
        storage.remove(f"{root}/a")
    assert caught.value.errno == errno.ENOTEMPTY
    storage.remove(f"{root}/a", recursive=True)
    assert names(root) == []


@pytest.mark.parametrize(
    "action", [storage.read_bytes, storage.listdir, storage.remove, lambda uri: storage.rename(uri, uri + "2")]
)
def test_a_missing_path_is_named(root, action):
    with pytest.raises(FileNotFoundError, match=f"{root}/absent"):
        action(f"{root}/absent")
    assert storage.stat(f"{root}/absent") is None


def test_files_and_folders_are_not_taken_for_each_other(root):
    storage.write_bytes(f"{root}/folder/file", b"x")
    assert storage.stat(f"{root}/folder/file/under") is None
    for kind, action, name in [
        (IsADirectoryError, storage.read_bytes, "folder"),
        (IsADirectoryError, storage.open_output, "folder"),
        (IsADirectoryError, lambda uri: storage.write_bytes(uri, b"", overwrite=True), "folder"),
        (NotADirectoryError, storage.listdir, "folder/file"),
        (NotADirectoryError, storage.makedirs, "folder/file/under"),
        (FileExistsError, storage.makedirs, "folder/file"),
    ]:
        with pytest.raises(kind, match=f"{root}/{name}"):
            action(f"{root}/{name}")
    assert names(root, recursive=True) == ["folder", "folder/file"]


def test_pyarrow_uses_the_file_system(root):
    table = pyarrow.table({"x": range(1000)})
    with storage.open_output(f"{root}/table/part.parquet") as file:
        pyarrow.parquet.write_table(table, file, row_group_size=100)
    filesystem, path = storage.resolve(f"{root}/table")
    assert pyarrow.parquet.read_table(path, filesystem=filesystem) == table


def test_a_forked_child_goes_on_using_it(root):
    storage.write_bytes(f"{root}/file", b"parent")
    with storage.open_input(f"{root}/file") as file:
        assert file.read(3) == b"par"
        child = multiprocessing.get_context("fork").Process(
            target=lambda: storage.write_bytes(f"{root}/child", file.read_at(3, 3) + storage.read_bytes(f"{root}/file"))
        )
        child.start()
        child.join(15)
        child.kill()
        assert child.exitcode == 0
    assert storage.read_bytes(f"{root}/child") == b"entparent"
    assert storage.read_bytes(f"{root}/file") == b"parent"
