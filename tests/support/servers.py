"""Loopback stand-ins for publishers' servers."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer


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
