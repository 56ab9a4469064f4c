"""A web server on the loopback, which replies as badly as a test asks."""

import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """Its `routes` map each path to the bytes to serve, or to a function that takes the request."""

    request_queue_size = 256

    def __init__(self, address="127.0.0.1"):
        super().__init__((address, 0), _Request)
        self.routes, self.hits, self.closing = {}, Counter(), threading.Event()
        self.url = f"http://{address}:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def serve_folder(self, folder):
        self.routes |= {f"/{file.name}": file.read_bytes() for file in folder.iterdir()}


class _Request(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.hits[path] += "Range" not in self.headers
        route = self.server.routes.get(path, lambda request: request.reply(status=404))
        with suppress(ConnectionError):
            route(self) if callable(route) else self.reply(route)

    do_HEAD = do_GET

    def reply(self, body=b"", status=200, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} if headers is None else headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


def silent(request):
    request.server.closing.wait()


def endless(piece, pause):
    def route(request):
        request.reply(headers={})
        while not request.server.closing.wait(pause):
            request.wfile.write(piece)

    return route


def first_then(first, then):
    """Return a route that behaves in one way for the first whole transfer, and in another from then on."""

    def route(request):
        is_first = "Range" not in request.headers and request.server.hits[request.path.partition("?")[0]] == 1
        first(request) if is_first else request.reply(then)

    return route
