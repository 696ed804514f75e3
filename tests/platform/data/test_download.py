"""Downloads, from a server on loopback that misbehaves as it is told."""

import hashlib
import http.server
import threading
from pathlib import Path

import pytest

from fedkin import InputError
from fedkin.data.sources import CHECKSUMS, PUBLISHED, download

CONTENT = bytes(range(256)) * 400
SUM = f"sha256:{hashlib.sha256(CONTENT).hexdigest()}"


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            server.asked.append((self.path[1:], start))
            if self.path == "/gone" or (self.path == "/busy" and len(server.asked) < 3):
                return self.send_error(404 if self.path == "/gone" else 503)
            content = (CONTENT[::-1] if self.path == "/wrong" else CONTENT)[start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[:20_000] if self.path == "/cuts" else content)

        def log_message(self, *_):
            pass

    monkeypatch.setattr(download, "WAITS", (0, 0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.fetch = lambda *names: download.download(
            [f"http://127.0.0.1:{server.server_port}/{name}" for name in names], Path("got/file"), SUM
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("names", "asked"),
    [
        (["gone", "wrong", "right"], [("gone", 0), ("wrong", 0), ("right", 0)]),
        (["busy"], [("busy", 0)] * 3),
        (["cuts"], [("cuts", start) for start in range(0, len(CONTENT), 20_000)]),
    ],
)
def test_mirrors_retries_and_resumption(server, names, asked):
    server.fetch(*names)
    server.fetch(*names)
    assert (Path("got/file").read_bytes(), server.asked) == (CONTENT, asked)


def test_a_wrong_file_is_never_kept(server):
    with pytest.raises(InputError, match=r"(?s)gone: .*404.*wrong: wrong checksum.*data\.folder"):
        server.fetch("gone", "wrong")
    assert not Path("got/file").exists()


def test_a_damaged_file_in_the_cache_is_fetched_again(server):
    server.fetch("right")
    Path("got/file").write_bytes(CONTENT[:-1])
    server.fetch("right")
    assert Path("got/file").read_bytes() == CONTENT


def test_every_published_file_but_nists_has_a_sum():
    known = {key.partition("/")[2] for key in CHECKSUMS}
    assert {file for source in PUBLISHED.values() for file in source.files} - known == {"by_class.zip", "by_write.zip"}
