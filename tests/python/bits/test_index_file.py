"""An index's file, and reading scattered rows of a memory map."""

import os
import pathlib
import resource
import stat

import numpy as np
import pytest

from backends import assert_same_bits
from rabbet import bits


@pytest.fixture
def vectors(rng):
    return rng.standard_normal((60, 20), np.float32)


@pytest.fixture
def path(tmp_path, vectors):
    index = bits.Index(vectors, metric="dot", keep="float16")
    index.add(vectors[:50])
    index.save(str(tmp_path / "index"))
    return tmp_path / "index"


def test_a_mapped_index_changes_its_file_only_when_saved(path, vectors):
    before = path.read_bytes()
    path.chmod(0o640)
    index, other = (bits.Index.load(path, mmap=True) for _ in range(2))
    old = other.search(vectors, 3)
    index.add(vectors[50:])
    index.remove(range(30))
    assert path.read_bytes() == before

    link = path.with_name("link")
    link.symlink_to(path)
    index.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    loaded = bits.Index.load(path)
    assert (len(loaded), loaded.metric, loaded.device) == (30, "dot", "cpu")
    for actual, expected in zip(
        (*loaded.search(vectors, 3), *other.search(vectors, 3)),
        (*index.search(vectors, 3), *old),
        strict=True,
    ):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("mmap", [False, True])
def test_an_empty_index(tmp_path, vectors, mmap):
    bits.Index(vectors, keep="float32").save(tmp_path / "index")
    index = bits.Index.load(tmp_path / "index", mmap=mmap)
    assert index.add(vectors[:2]).tolist() == index.search(vectors[0], 2)[1].tolist() == [0, 1]


def test_a_save_that_fails_midway_leaves_the_old_file(path, vectors):
    before = path.read_bytes()
    index = bits.Index.load(path)
    index.add(vectors)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before), limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large.*index"):
            index.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before
    with pytest.raises(FileNotFoundError, match="missing/index"):
        index.save(path.parent / "missing/index")


@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_of_the_wrong_length_is_refused(path, mmap):
    whole = path.read_bytes()
    lengths = [*range(0, 400, 17), *range(len(whole) - 4500, len(whole), 67), len(whole) - 1]
    for content in [whole + b"\n", *(whole[:length] for length in lengths)]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"Index\.load: cannot read '.*index'"):
            bits.Index.load(path, mmap=mmap)


def test_a_changed_byte_is_refused_or_harmless(path, vectors):
    whole = path.read_bytes()
    expected = bits.Index.load(path).search(vectors[0], 50)
    refused = 0
    for place in [*range(0, 700, 3), *range(len(whole) - 4500, len(whole), 19)]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        try:
            index = bits.Index.load(path)
        except ValueError:
            refused += 1
        else:
            assert_same_bits(index.search(vectors[0], 50)[0], expected[0])
    # Only the padding between the arrays has no meaning.
    assert refused > 400


def test_other_files_are_refused(path):
    path.write_bytes(path.read_bytes().replace(b'"version": 1', b'"version": 2'))
    with pytest.raises(ValueError, match="format version 2"):
        bits.Index.load(path)
    with path.open("wb") as file:
        np.save(file, np.array([print], object))
    with pytest.raises(ValueError, match="in place of the header"):
        bits.Index.load(path)


def bytes_read_cold(path, work):
    def read_so_far():
        return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock

    with pathlib.Path(path).open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = read_so_far()
    work()
    if read_so_far() == before:
        pytest.skip("this file system reads nothing from a disk")
    return read_so_far() - before


def test_rescore_reads_only_its_rows_of_a_cold_map(tmp_path):
    np.save(tmp_path / "vectors.npy", np.ones((8000, 256), np.float32))
    vectors = np.load(tmp_path / "vectors.npy", mmap_mode="r")[1:]
    query, ids = np.ones(256, np.float32), np.arange(100, 8000, 400)
    bits.rescore(query, query[None], ids, 1)
    read = bytes_read_cold(tmp_path / "vectors.npy", lambda: bits.rescore(query, vectors, ids, 1))
    assert read <= len(ids) * 2 * resource.getpagesize()
