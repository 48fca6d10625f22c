"""A web server on loopback whose pages a test sets."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Site(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.pages, self.requests = {}, []
        self.hung_up = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def page(self, body, path="/", status=200, **headers):
        """Returns the URL. ``body`` is text, bytes or an iterator of bytes; a header of None is left out."""
        chunks = [body.encode()] if isinstance(body, str) else [body] if isinstance(body, bytes) else body
        self.pages[path] = (status, {"content_type": "text/html", **headers}, chunks)
        return self.url + path

    def redirect(self, path, location, body=""):
        return self.page(body, path, 302, location=location)

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        status, headers, chunks = self.server.pages.get(self.path.partition("?")[0], (404, {}, []))
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with contextlib.suppress(OSError):
            for chunk in chunks:
                self.wfile.write(chunk)
            return
        self.server.hung_up.set()

    def log_message(self, *_):
        pass
