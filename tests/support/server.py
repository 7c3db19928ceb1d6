"""A loopback HTTP server that answers each path from a script."""

import re
import socket
import struct
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply(status=200, body=b"", length=True, **headers):
    def answer(handler):
        handler.send_response(status)
        handler.close_connection = length is not True
        if length is not False:
            handler.send_header("Content-Length", str(len(body) if length is True else length))
        for name, value in headers.items():
            handler.send_header(name.replace("_", "-"), value)
        handler.end_headers()
        handler.wfile.write(body)

    return answer


def stored(body, etag='"1"', delay_s=0.0, longest_range=None, send=None):
    """As an object store answers: with ranges and a validator. It counts what it sends.

    ``send`` replaces ``reply``, to alter the answer.
    """

    def answer(handler):
        server = handler.server
        server.under_way.append(handler)
        server.most_at_once = max(server.most_at_once, len(server.under_way))
        server.stopping.wait(delay_s)
        server.under_way.remove(handler)
        status, part, headers = 200, body, {"ETag": etag} if etag else {}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", handler.headers.get("Range", "")):
            start = int(asked[1])
            status, part = 206, body[start : int(asked[2]) + 1][:longest_range]
            headers["Content_Range"] = f"bytes {start}-{start + len(part) - 1}/{len(body)}"
        server.bytes_sent += len(part)
        (send or reply)(status if part else 416, part, **headers)(handler)

    return answer


def stall(handler):
    handler.server.stopping.wait(30)


def drip(prefix):
    def answer(handler):
        handler.wfile.write(prefix)
        for _ in range(600):
            if handler.server.stopping.wait(0.05):
                return
            handler.wfile.write(b"x")

    return answer


def reset(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\nabc")
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.connection.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        path = self.path.partition("?")[0]
        self.server.clients.add(self.client_address)
        seen, script = self.server.requests[path], self.server.scripts.get(path, [reply(404)])
        seen.append(self.headers)
        self.close_connection = True  # unless the answer is one with an exact length
        with suppress(OSError):  # the client is meant to hang up on some answers
            script[min(len(seen), len(script)) - 1](self)

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.scripts, self.requests = {}, defaultdict(list)
        self.under_way, self.most_at_once, self.bytes_sent = [], 0, 0
        self.clients = set()  # one for each connection
        self.stopping = threading.Event()

    def url(self, path, *script):
        """The answers are given in turn, and the last one from then on."""
        self.scripts[path] = script
        return f"http://127.0.0.1:{self.server_port}{path}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.stopping.set()
        self.shutdown()
        self.server_close()
