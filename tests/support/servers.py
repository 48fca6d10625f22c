"""A web server of a test's own, which is also enough of a proxy and of a package registry."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path, self.headers))
        page = self.server.pages.get(self.path)
        self.send_response(404 if page is None else 200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(page or b"")))
        self.end_headers()
        self.wfile.write(page or b"")

    def do_POST(self):
        self.server.pages[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def do_CONNECT(self):
        self.server.requests.append((self.command, self.path, self.headers))
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        self.handle_one_request()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(pages):
    """Its address is on loopback, and is not a sandbox's localhost."""
    with ThreadingHTTPServer(("127.0.0.2", 0), _Handler) as server:
        server.pages, server.requests, server.host = pages, [], f"127.0.0.2:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
