import io
import random
import tarfile
import tracemalloc
import zipfile

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources import archives
from qwen_vl_safe._sources.resolve import open_source
from tests.support.calls import forbid, image, video
from tests.support.encoding import Pipe


def write(path, members):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as out:
            for name, data in members.items():
                out.writestr(name, data)
        return
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as out:
        for name, data in members.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            out.addfile(info, io.BytesIO(data))


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_members_come_from_an_index_that_follows_the_file(
    tmp_path, jpeg, videos, monkeypatch, name
):
    scheme, path = name.split(".")[1], tmp_path / name
    write(path, {"in/a b.jpg": jpeg(), "clip.mp4": videos.bytes("plain.mp4")})
    assert image(f"{scheme}://in/a b.jpg::{path}")[0].size == (168, 112)
    with monkeypatch.context() as patch:
        forbid(patch, archives, "_Listing")
        assert not video(f"{scheme}://clip.mp4::file://{path}").repairs
        with pytest.raises(safe.MediaNotFoundError, match="no such member"):
            image(f"{scheme}://absent.jpg::{path}")
    write(path, {"in/a b.jpg": jpeg(size=(56, 56))})
    assert image(f"{scheme}://in/a b.jpg::{path}")[0].size == (56, 56)
    with pytest.raises(safe.LimitError, match="max_download_bytes"):
        image(f"{scheme}://in/a b.jpg::{path}", {"max_download_bytes": 100})
    path.write_bytes(path.read_bytes()[:600])
    with pytest.raises(safe.DownloadError, match="the archive cannot be read"):
        image(f"{scheme}://in/a b.jpg::{path}")


def read(name, path, timeout_s=60):
    url = f"{path.name.split('.')[1]}://{name}::{path}"
    with open_source(url, safe.Options(), Deadline(timeout_s)) as blob:
        return blob.read()


@pytest.mark.parametrize("name", ["a.zip", "streamed.zip", "a.tar", "a.tar.gz"])
def test_the_members_before_a_cut_load(tmp_path, name):
    members = {f"{number}.bin": random.Random(number).randbytes(30_000) for number in range(4)}
    path = tmp_path / name
    if name == "streamed.zip":  # its sizes come after the data
        with path.open("wb") as file, zipfile.ZipFile(Pipe(file), "w") as out:
            for member, data in members.items():
                out.writestr(member, data)
    else:
        write(path, members)
    path.write_bytes(path.read_bytes()[:80_000])
    for member in ("1.bin", "0.bin"):
        assert read(member, path) == members[member]
    for member in ("2.bin", "3.bin"):
        with pytest.raises(safe.DownloadError, match="the archive cannot be read"):
            read(member, path)


@pytest.mark.parametrize("name", ["a.zip", "a.tar"])
def test_names_that_are_long_foreign_or_share_a_hash(tmp_path, name):
    names = ["plumless", "buckeroo", "图片/é.jpg", "deep/" * 60 + "a"]  # the first two share a CRC
    write(path := tmp_path / name, {each: each.encode() for each in names})
    assert [read(each, path).decode() for each in names] == names


def test_zips_as_other_tools_write_them(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as out:
        out.comment = b"a comment"
        out.writestr("a", b"1" * 99, zipfile.ZIP_BZIP2)
        out.writestr("XX", b"2" * 99, zipfile.ZIP_LZMA)
    # A program in front, as a self-extracting one has, and UTF-8 without its flag.
    path.write_bytes(b"#!/bin/sh\n" + path.read_bytes().replace(b"XX", "é".encode()))
    assert (read("a", path), read("é", path)) == (b"1" * 99, b"2" * 99)


def test_links_and_replaced_members_in_a_tar(tmp_path):
    write(path := tmp_path / "a.tar", {"in/a": b"old"})
    with tarfile.open(path, "a") as out:
        (info := tarfile.TarInfo("in/a")).size = 3
        out.addfile(info, io.BytesIO(b"new"))
        links = [("hard", "in/a", tarfile.LNKTYPE), ("in/soft", "a", tarfile.SYMTYPE)]
        for name, target, kind in [*links, ("loop", "loop", tarfile.SYMTYPE)]:
            info = tarfile.TarInfo(name)
            info.linkname, info.type = target, kind
            out.addfile(info)
    assert {read(name, path) for name in ("in/a", "hard", "in/soft")} == {b"new"}
    with pytest.raises(safe.MediaNotFoundError):
        read("loop", path)


def test_many_shards_are_each_listed_once_in_little_memory(tmp_path, monkeypatch):
    write(first := tmp_path / "0.zip", {str(number): b"x" for number in range(500)})
    shards = [tmp_path / f"{number}.zip" for number in range(1, 101)]
    for shard in shards:
        shard.hardlink_to(first)
    read("0", first)
    tracemalloc.start()
    for shard in shards:
        read("0", shard)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    forbid(monkeypatch, archives, "_Listing")
    assert all(read("499", shard) == b"x" for shard in shards) and kept < 20 * 100 * 500


def test_listing_meets_the_deadline_and_keeps_nothing_of_that(tmp_path):
    write(path := tmp_path / "a.tar.gz", {str(n): random.randbytes(200) for n in range(2000)})
    with pytest.raises(safe.MediaTimeoutError, match="archive"):
        read("0", path, timeout_s=0.005)
    assert len(read("1999", path)) == 200


def test_a_member_of_a_streamed_tar(tmp_path, jpeg):
    write(path := tmp_path / "a.tar", {"a.jpg": jpeg()})
    with tarfile.open(path, "r|") as stream:
        assert image(stream.extractfile(stream.next()))[0].size == (168, 112)
