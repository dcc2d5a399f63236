"""Loopback stand-ins for publishers' servers."""

import json
import threading
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import shapely


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def serving_folder(folder):
    return serving(partial(QuietFiles, directory=folder))


def serving_ranges(folder, faults=None, sent=None):
    """As an object store does. `faults` gives a status, or "silence", for some paths, and `sent`
    gains the bytes of each answer."""

    class Ranges(QuietFiles):
        def do_HEAD(self):
            self.do_GET(with_body=False)

        def do_GET(self, with_body=True):
            name = self.path.partition("?")[0].lstrip("/")
            fault = (faults or {}).get(name) or (None if (folder / name).is_file() else 404)
            if fault == "silence":
                # Until the client gives up.
                self.rfile.read()
                return
            if fault:
                self.send_error(fault)
                return
            content, asked = (folder / name).read_bytes(), self.headers.get("Range")
            self.send_response(206 if asked else 200)
            if asked:
                first, last = map(int, asked.removeprefix("bytes=").split("-"))
                last = min(last, len(content) - 1)
                self.send_header("Content-Range", f"bytes {first}-{last}/{len(content)}")
                content = content[first : last + 1]
            self.send_header("Content-Length", str(len(content)))
            self.send_header("Accept-Ranges", "bytes")
            self.end_headers()
            if with_body:
                self.wfile.write(content)
                if sent is not None:
                    sent.append((name, len(content)))

    return serving(Ranges)


class JsonAnswers(QuietFiles):
    def answer(self, document, status=200):
        content = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def serving_catalogue(items, merge=False, asked=None):
    """A STAC API with two items a page. Its `next` holds the whole question, as Earth Search's
    does, or with `merge` only the token. `asked` gains each question, and GET /search is all."""

    def fits(item, question):
        when = datetime.fromisoformat(item["properties"]["datetime"])
        first, last = question.get("datetime", "../..").split("/")
        box = shapely.box(*question.get("bbox", (-180, -90, 180, 90)))
        return (
            item["collection"] in question.get("collections", [item["collection"]])
            and (first == ".." or datetime.fromisoformat(first) <= when)
            and (last == ".." or when <= datetime.fromisoformat(last))
            and box.intersects(shapely.geometry.shape(item["geometry"]))
        )

    class Api(JsonAnswers):
        @property
        def root(self):
            return f"http://127.0.0.1:{self.server.server_port}"

        def do_GET(self):
            about = {"stac_version": "1.0.0", "description": "-", "links": []}
            if self.path == "/search":
                self.page({})
            elif self.path == "/collections":
                extent = {"spatial": {"bbox": [[0] * 4]}, "temporal": {"interval": [[None] * 2]}}
                about |= {"type": "Collection", "license": "other", "extent": extent}
                names = {item["collection"] for item in items}
                self.answer({"collections": [about | {"id": n} for n in names], "links": []})
            elif self.path == "/":
                parts = "core", "item-search", "collections"
                about["conformsTo"] = [f"https://api.stacspec.org/v1.0.0/{part}" for part in parts]
                search = {"rel": "search", "type": "application/geo+json", "method": "POST"}
                about["links"] = [
                    {"rel": "self", "href": self.root},
                    {"rel": "data", "href": f"{self.root}/collections"},
                    search | {"href": f"{self.root}/search"},
                ]
                self.answer(about | {"type": "Catalog", "id": "loopback"})
            else:
                self.answer({"code": "NotFound"}, 404)

        def do_POST(self):
            self.page(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def page(self, question):
            if asked is not None:
                asked.append(question)
            found, start = [x for x in items if fits(x, question)], question.get("token", 0)
            body = ({} if merge else question) | {"token": start + 2}
            onward = {"rel": "next", "href": f"{self.root}/search", "method": "POST"}
            links = [onward | {"body": body, "merge": merge}] * (start + 2 < len(found))
            page = {"features": found[start : start + 2], "links": links}
            self.answer(page | {"type": "FeatureCollection"})

    return serving(Api)
