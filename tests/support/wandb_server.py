"""A loopback W&B server, which accepts a run's curves and summary. It has no artifacts."""

import base64
import gzip
import json
from contextlib import contextmanager
from types import SimpleNamespace

from tests.support.servers import QuietFiles, serving


@contextmanager
def wandb_server():
    """Its `requests` are each an API key and a body."""
    server = SimpleNamespace(host="", requests=[])

    class Handler(QuietFiles):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            login = (self.headers["Authorization"] or "").removeprefix("Basic ")
            key = base64.b64decode(login).decode().partition(":")[2]
            server.requests.append((key, body.decode(errors="replace")))
            project = {"id": "1", "name": "ice", "entity": {"id": "1", "name": "lab"}}
            viewer = {"id": "1", "entity": "lab", "username": "me", "name": "me", "email": ""}
            viewer |= {"admin": False, "flags": "{}", "deletedAt": None, "teams": {"edges": []}}
            data = {
                "viewer": viewer | {"apiKeys": {"edges": []}},
                "upsertBucket": {"bucket": {"id": "1", "name": "run", "project": project}},
                "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
            }
            content = json.dumps({"data": data}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

    with serving(Handler) as server.host:
        yield server
