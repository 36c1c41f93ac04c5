import base64
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from opsd.data import downloads
from opsd.data.images import load_image
from opsd.errors import UserError
from tests.support.files import write_picture, write_rows
from tests.support.parts import read_examples


@pytest.fixture
def find(tmp_path):
    files = "set/images/a.png set/images/b.png set/deep/train/c.png set/deep/test/c.png up.png images/d.png other/e.png"
    for name in [*files.split(), "root/images/a.png", "root/x/f.png"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        write_picture(tmp_path / name, 9, 7)
    (tmp_path / "set/images/loop").symlink_to(tmp_path / "set")

    def image(name, **settings):
        (example,) = read_examples(
            write_rows(tmp_path / "set/rows.jsonl", [{"prompt": "?", "image": name}]), **settings
        )
        return example.student.images[0]

    return image


@pytest.mark.parametrize(
    ("name", "root", "found"),
    [
        ("images/a.png", None, "set/images/a.png"),
        (" .\\images\\a.png ", None, "set/images/a.png"),
        ("set/images/a.png", None, "set/images/a.png"),
        ("up.png", None, "up.png"),
        ("b.png", None, "set/images/b.png"),
        ("d.png", None, "images/d.png"),
        ("/mnt/theirs/images/a.png", None, "set/images/a.png"),
        ("C:\\Users\\x\\b.png", None, "set/images/b.png"),
        ("file:///mnt/test/c.png", None, "set/deep/test/c.png"),
        ("images/a.png", "root", "root/images/a.png"),
        ("f.png", "root", "root/x/f.png"),
    ],
)
def test_names_that_one_file_fits(find, tmp_path, name, root, found):
    assert find(name, media_root=root and str(tmp_path / root)).path == tmp_path / found


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("c.png", "could be any of 2 files"),
        ("/mnt/val/c.png", "could be any of 2 files"),
        ("val/b.png", "does not exist"),
        ("e.png", "does not exist"),
        ("images", "does not exist"),
    ],
)
def test_names_that_none_or_several_fit(find, name, message):
    with pytest.raises(UserError, match=rf"line 1 \(id 1\): image .*{message}"):
        find(name)


@pytest.mark.parametrize("prefix", ["", "data:image/png;base64,"])
def test_base64(find, tmp_path, prefix):
    content = (tmp_path / "up.png").read_bytes()
    assert find(prefix + base64.b64encode(content).decode()).path == content


def test_urls_are_fetched_once_and_only_when_allowed(find, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def do_GET(self):
            if self.path not in ("/moved.png", "/cut.png"):
                return super().do_GET()
            self.send_response(302 if self.path == "/moved.png" else 200)
            self.send_header("Location", "/up.png")
            self.send_header("Content-Length", "0" if self.path == "/moved.png" else "99")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            with pytest.raises(UserError, match=r"only with data\.allow_urls"):
                find(f"{url}/up.png")
            assert requests == []
            assert [load_image(find(f"{url}/up.png", allow_urls=True)).size for _ in range(2)] == [(9, 7)] * 2
            assert requests == ["/up.png"]
            with pytest.raises(UserError, match=r"cannot be fetched: .*404"):
                find(f"{url}/gone.png", allow_urls=True)
            assert load_image(find(f"{url}/moved.png", allow_urls=True)).size == (9, 7)
            with pytest.raises(UserError, match=r"cut\.png cannot be fetched"):
                find(f"{url}/cut.png", allow_urls=True)
            monkeypatch.setattr(downloads, "MAX_DOWNLOAD_BYTES", 10)
            with pytest.raises(UserError, match="larger than the limit"):
                find(f"{url}/images/d.png", allow_urls=True)
        finally:
            server.shutdown()
    assert len(list((tmp_path / "cache/opsd/media").iterdir())) == 2
