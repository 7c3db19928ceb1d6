import io
import tarfile
import zipfile

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._sources import archives
from tests.support.calls import image, video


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
        patch.delattr(archives._Archive, "__init__")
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


def test_a_member_of_a_streamed_tar(tmp_path, jpeg):
    write(path := tmp_path / "a.tar", {"a.jpg": jpeg()})
    with tarfile.open(path, "r|") as stream:
        assert image(stream.extractfile(stream.next()))[0].size == (168, 112)
