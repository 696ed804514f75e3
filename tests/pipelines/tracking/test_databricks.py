"""MLflow's client against a mock of Databricks on loopback, which takes only absolute names."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fedkin_pipelines.tracking.store import MlflowStore


@pytest.fixture
def created(monkeypatch):
    names = []

    class Workspace(BaseHTTPRequestHandler):
        def do_GET(self):
            if "/Me" in self.path:
                self.answer(200, {"userName": "ada@example.org"})
            else:
                self.answer(404, {"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "none"})

        def do_POST(self):
            names.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["name"])
            self.answer(200, {"experiment_id": "1"})

        def answer(self, status, content):
            body = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Workspace) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("DATABRICKS_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("DATABRICKS_TOKEN", "made-up")
        monkeypatch.setenv("DATABRICKS_AUTH_TYPE", "pat")  # No other kind is tried, such as a cloud's.
        yield names
        server.shutdown()


@pytest.mark.full
def test_a_plain_name_goes_into_the_users_own_folder(created):
    for name in ("study", "/Shared/study"):
        MlflowStore().connect("databricks", name)
    assert created == ["/Users/ada@example.org/study", "/Shared/study"]
