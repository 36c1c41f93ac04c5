import os
import time

import pytest

from opsd.file_digests import FileDigests, digest_bytes


@pytest.fixture
def hashed(tmp_path, monkeypatch):
    """A function that digests a file as a new start would, and says whether it had to read it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def start(path):
        reads = []
        with FileDigests("images", lambda file: reads.append(file) or digest_bytes(file)) as digests:
            return digests.of(path), bool(reads)

    return start


@pytest.fixture
def a_minute_later(monkeypatch):
    monkeypatch.setattr("opsd.file_digests.time.time_ns", lambda now=time.time_ns: now() + 60 * 10**9)


def test_a_file_is_read_once_and_again_after_a_change_that_keeps_its_size_and_date(tmp_path, hashed, a_minute_later):
    image = tmp_path / "a.png"
    image.write_bytes(b"red")
    before = image.stat()
    red = digest_bytes(image)
    assert [hashed(image), hashed(image)] == [(red, True), (red, False)]
    while image.stat().st_ctime_ns == before.st_ctime_ns:
        image.write_bytes(b"tan")
        os.utime(image, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hashed(image) == (digest_bytes(image), True) != (red, True)


def test_a_file_that_has_just_been_written_is_not_remembered(tmp_path, hashed, monkeypatch):
    image = tmp_path / "a.png"
    image.write_bytes(b"red")
    monkeypatch.setattr("opsd.file_digests.time.time_ns", lambda: image.stat().st_ctime_ns + 1)
    assert hashed(image)[1] and hashed(image)[1]


def test_a_damaged_or_unwritable_store_only_costs_a_read(tmp_path, hashed, a_minute_later, monkeypatch):
    image = tmp_path / "a.png"
    image.write_bytes(b"red")
    hashed(image)
    (store,) = tmp_path.glob("cache/opsd/digests/*")
    store.write_text("{")
    assert hashed(image) == (digest_bytes(image), True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(image))
    assert hashed(image) == (digest_bytes(image), True)
