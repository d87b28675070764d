"""A small S3 server on loopback, over a folder whose subfolders are the buckets.

It lists (version 2), and answers HEAD and ranged GET. It checks no signature. As a process of its own,

    python tests/support/s3_server.py FOLDER --latency 0.05

prints its endpoint on the first line, and serves until its standard input closes or it is terminated.
"""

import argparse
import contextlib
import os
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

# With these a client looks for no credentials, and asks no metadata service.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy-key",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}
ERROR_CODES = {403: "AccessDenied", 404: "NoSuchKey", 416: "InvalidRange", 503: "SlowDown"}


def storage_options(endpoint):
    """For s3fs. The environment needs `ENVIRONMENT` too."""
    return {
        "key": ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "secret": ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
        "endpoint_url": endpoint,
    }


class Request(NamedTuple):
    method: str  # "LIST", "HEAD" or "GET"
    path: str  # bucket/key
    start: int
    bytes: int  # of the file, as sent


class S3Server:
    """Serves from threads of this process, until `close()` or the end of a `with` block.

    `latency` is added to each request, and may be set at any time. `requests` is the log.
    """

    def __init__(self, folder, latency=0.0, page_size=1000):
        self.folder, self.latency, self.page_size = Path(folder).resolve(), latency, page_size
        self.requests = []
        self.closing = threading.Event()
        self._faults = []
        self._lock = threading.Lock()
        self._server = _Server(self)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        self.storage_options = storage_options(self.endpoint)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()

    def fail(self, *faults, path="", method="GET"):
        """Script the next replies to requests whose path contains `path`, one for each fault.

        A fault is a status, "reset" (no reply), "cut" (half of the promised body), "short" (a complete reply
        with half of the range), "stall" (no reply until the server closes) or None (a good reply).
        """
        with self._lock:
            self._faults += [(method, path, fault) for fault in faults]

    def heal(self):
        with self._lock:
            self._faults.clear()

    def next_fault(self, method, path):
        with self._lock:
            for number, (wanted, part, _) in enumerate(self._faults):
                if wanted == method and part in path:
                    return self._faults.pop(number)[2]
        return None

    @property
    def bytes_sent(self):
        return sum(request.bytes for request in self.requests)

    def close(self):
        self.closing.set()
        self._server.shutdown()
        for connection in list(self._server.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._server.server_close()
        self._thread.join()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def __init__(self, owner):
        self.owner, self.connections = owner, set()
        super().__init__(("127.0.0.1", 0), _Handler)

    def process_request(self, request, address):
        self.connections.add(request)
        super().process_request(request, address)

    def shutdown_request(self, request):
        self.connections.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError):  # a client may hang up at any time
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        owner, url = self.server.owner, urlsplit(self.path)
        path, query = unquote(url.path).lstrip("/"), dict(parse_qsl(url.query))
        method = "LIST" if "list-type" in query else self.command
        owner.closing.wait(owner.latency)
        fault = owner.next_fault(method, path)
        file = Path(os.path.normpath(owner.folder / path))
        is_inside = file.is_relative_to(owner.folder)
        if is_inside and method != "LIST" and fault in (None, "cut", "short") and os.path.isfile(file):
            self.send_file(path, file, fault)
            return
        owner.requests.append(Request(method, path, 0, 0))
        if fault in ("reset", "stall"):
            owner.closing.wait(None if fault == "stall" else 0)
            self.close_connection = True
        elif isinstance(fault, int):
            self.send_failure(fault)
        elif not is_inside or "/" in path.rstrip("/") or not os.path.isdir(file):
            self.send_failure(404)
        else:
            self.send_xml(200, _listing(file, query, owner.page_size) if method == "LIST" else "")

    do_HEAD = do_GET

    def send_file(self, path, file, fault):
        with open(file, "rb") as opened:
            status = os.fstat(opened.fileno())
            start, stop = 0, status.st_size
            if asked := self.headers.get("Range"):
                first, last = asked.removeprefix("bytes=").split("-")
                if not first:
                    start = max(0, stop - int(last))
                else:
                    start, stop = int(first), min(stop, int(last) + 1) if last else stop
                if start >= stop:
                    self.send_failure(416)
                    return
            if fault == "short":
                stop = (start + stop) // 2
            count = 0 if self.command == "HEAD" else (stop - start) // (2 if fault == "cut" else 1)
            self.server.owner.requests.append(Request(self.command, path, start, count))
            self.send_response(206 if asked else 200)
            self.send_header("Content-Length", stop - start)
            self.send_header("ETag", f'"{status.st_size:x}-{status.st_mtime_ns:x}"')
            self.send_header("Last-Modified", self.date_time_string(status.st_mtime))
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{status.st_size}")
            self.end_headers()
            if count:
                self.connection.sendfile(opened, start, count)
            self.close_connection |= fault == "cut"

    def send_failure(self, status):
        code = ERROR_CODES.get(status, "InternalError")
        self.send_xml(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>")

    def send_xml(self, status, text):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/xml")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _listing(bucket, query, page_size):
    prefix, after = query.get("prefix", ""), query.get("continuation-token", "")
    keys = []
    if ".." not in prefix.split("/") and not prefix.startswith("/"):
        for folder, folders, names in os.walk(bucket / prefix.rpartition("/")[0]):
            base = "" if Path(folder) == bucket else f"{Path(folder).relative_to(bucket)}/"
            keys += [base + name for name in names]
            if query.get("delimiter"):
                keys += [f"{base}{name}/" for name in folders]
                break
    keys = sorted(key for key in keys if key.startswith(prefix) and key > after)
    page = keys[: min(page_size, int(query.get("max-keys", page_size)))]
    parts = [f"<KeyCount>{len(page)}</KeyCount><IsTruncated>{str(page != keys).lower()}</IsTruncated>"]
    if page and page != keys:
        parts.append(f"<NextContinuationToken>{escape(page[-1])}</NextContinuationToken>")
    for key in page:
        if key.endswith("/"):
            parts.append(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>")
        else:
            status = os.stat(bucket / key)
            parts.append(
                f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size>"
                f'<ETag>"{status.st_size:x}-{status.st_mtime_ns:x}"</ETag>'
                "<LastModified>2020-01-01T00:00:00.000Z</LastModified></Contents>"
            )
    return f"<ListBucketResult>{''.join(parts)}</ListBucketResult>"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--latency", type=float, default=0.0, help="seconds added to each request")
    arguments = parser.parse_args()
    with S3Server(arguments.folder, arguments.latency) as server:
        print(server.endpoint, flush=True)
        sys.stdin.read()
