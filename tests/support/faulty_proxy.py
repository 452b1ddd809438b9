"""Passes requests on to the tests' S3 server, and spoils those that a test asks it to."""

import http.client
import re
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_ERRORS = {"busy": (503, "SlowDown"), "deny": (403, "AccessDenied")}


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.endpoint = target.removeprefix("http://"), f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # such as "GET /bucket/key"
        self.faults = []  # those still to come
        self.ended, self._lock = threading.Event(), threading.Lock()

    def spoil(self, pattern, fault, times=1):
        """`fault` is `stall` (no answer), `cut` (half of it), `unanswered` (done, but no answer), `busy` or `deny`."""
        self.faults += [(pattern, fault)] * times

    def fault_for(self, request):
        with self._lock:
            self.requests.append(request)
            place = next((n for n, (pattern, _) in enumerate(self.faults) if re.search(pattern, request)), None)
            return None if place is None else self.faults.pop(place)[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _relay(self):
        body, fault = self._body(), self.server.fault_for(f"{self.command} {self.path}")
        self.close_connection = fault is not None
        if fault == "stall":
            self.server.ended.wait()
        elif fault in _ERRORS:
            status, code = _ERRORS[fault]
            content = f"<Error><Code>{code}</Code><Message>as asked</Message></Error>".encode()
            self._answer(status, {"Content-Length": len(content), "Connection": "close"}, content)
        else:
            with closing(http.client.HTTPConnection(self.server.target)) as connection:
                connection.request(self.command, self.path, body or None, dict(self.headers))
                answer = connection.getresponse()
                content, headers = answer.read(), {name.title(): value for name, value in answer.getheaders()}
            headers.pop("Transfer-Encoding", None)
            headers.setdefault("Content-Length", len(content))
            if fault != "unanswered":
                self._answer(answer.status, headers, content[: len(content) // 2] if fault == "cut" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay

    def _body(self):
        """As it was sent, so that its signature holds."""
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body, size = b"", None
        while size != 0:
            size = int((line := self.rfile.readline()).partition(b";")[0], 16)
            body += line + self.rfile.read(size + 2)
        return body

    def _answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)


@contextmanager
def running(target):
    with Proxy(target) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.ended.set()
            proxy.shutdown()
