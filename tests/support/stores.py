"""S3 and GCS servers on loopback, which record their requests and fail on demand."""

import logging
import re
import sys
import threading
import uuid
from functools import partial
from http.server import ThreadingHTTPServer
from inspect import ismethod
from multiprocessing.managers import BaseManager, BaseProxy
from urllib.parse import quote
from urllib.request import ProxyHandler, build_opener

from gcp_storage_emulator.handlers.buckets import create_bucket
from gcp_storage_emulator.server import RequestHandler
from gcp_storage_emulator.storage import Storage
from moto.core import DEFAULT_ACCOUNT_ID
from moto.moto_server.werkzeug_app import MotoRequestHandler, create_backend_app
from moto.s3.models import s3_backends
from werkzeug.serving import make_server

HOST = "127.0.0.1"
KEY_ID, SECRET = "AKIASHARDMILLTESTKEY", "not/a+real/secret"
CUT = "cut"  # a fault: the connection closes halfway through the answer
DATASET_FILE = re.compile(r"_SUCCESS|_manifest\.json|part-[0-9]{5}-\w+\.tfrecord(\.gz)?")
_S3_CODES = {403: "AccessDenied", 500: "InternalError", 503: "SlowDown"}


class Bucket:
    """A new bucket, filled and examined behind Shardmill's back."""

    def __init__(self, servers, scheme):
        self.server, self.name = servers[scheme], f"bucket-{uuid.uuid4().hex[:8]}"
        self.uri = f"{scheme}://{self.name}"
        self.server.create(self.name)

    def put(self, key, content):
        self.server.put(self.name, key, content)
        return f"{self.uri}/{key}"

    def under(self, prefix):
        objects = self.server.objects(self.name)
        return {key.removeprefix(prefix): objects[key] for key in sorted(objects) if key.startswith(prefix)}

    def shards(self, prefix):
        return [content for key, content in self.under(prefix).items() if ".tfrecord" in key]

    def strays(self, prefix):
        """What is no part of the dataset there. The empty name is the marker of the folder itself."""
        return [name for name in self.under(prefix) if name and not DATASET_FILE.fullmatch(name)]


class Server:
    """A request is known by one line: its method, its target and any range."""

    def __init__(self):
        self.reset()
        server = self._bind()
        self._url = f"http://{HOST}:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def reset(self):
        self._requests, self._faults = [], {}

    def requests(self):
        return self._requests

    def fail(self, pattern, fault, *, once=False):
        """Answer the requests that match with an HTTP status, or CUT."""
        self._faults[pattern] = fault, once

    def pending_faults(self):
        return list(self._faults)

    def receive(self, method, target, byte_range):
        self._requests.append(request := f"{method} {target} {byte_range or ''}".strip())
        for pattern, (fault, once) in list(self._faults.items()):
            if re.search(pattern, request) and (not once or self._faults.pop(pattern, None)):
                return fault
        return None


class S3(Server):
    def _bind(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto, self._backend = create_backend_app("s3"), s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        return make_server(HOST, 0, self._answer, threaded=True, request_handler=MotoRequestHandler)

    def _answer(self, environ, start_response):
        fault = self.receive(environ["REQUEST_METHOD"], environ["RAW_URI"], environ.get("HTTP_RANGE"))
        if fault is None:
            return self._moto(environ, start_response)
        if fault == CUT:
            whole = b"".join(self._moto(environ, start_response))
            return [whole[: len(whole) // 2]]
        start_response(f"{fault} Refused", [("Content-Type", "application/xml")])
        # As some gateways do, it quotes the request, and with it the key's id.
        message = environ["HTTP_AUTHORIZATION"]
        return [f"<Error><Code>{_S3_CODES[fault]}</Code><Message>{message}</Message></Error>".encode()]

    def environment(self):
        return {"AWS_ENDPOINT_URL": self._url, "AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}

    def create(self, bucket):
        self._backend.create_bucket(bucket, "us-east-1")

    def put(self, bucket, key, content):
        self._backend.put_object(bucket, key, content)

    def objects(self, bucket):
        return {key: stored.value for key, stored in self._backend.get_bucket(bucket).keys.items()}


class _LockedStorage(Storage):
    """The emulator's own is made for one thread."""

    _lock = threading.RLock()

    def __getattribute__(self, name):
        found = super().__getattribute__(name)

        def locked(*arguments, **options):
            with _LockedStorage._lock:
                return found(*arguments, **options)

        return locked if ismethod(found) else found


class Gcs(Server):
    def _bind(self):
        self._storage = _LockedStorage(use_memory_fs=True)
        # The emulator's own server has one thread, and hangs while a download is left half read.
        return _QuietServer((HOST, 0), partial(_GcsHandler, self, self._storage))

    def environment(self):
        return {"STORAGE_EMULATOR_HOST": self._url}

    def create(self, bucket):
        create_bucket(bucket, self._storage)

    def put(self, bucket, key, content):
        target = f"{self._url}/upload/storage/v1/b/{bucket}/o?uploadType=media&name={quote(key, safe='')}"
        build_opener(ProxyHandler({})).open(target, content).close()

    def objects(self, bucket):
        return {key: self._storage.get_file(bucket, key) for key in self._storage.objects.get(bucket, ())}


class _GcsHandler(RequestHandler):
    def __init__(self, owner, *arguments):
        self._owner = owner
        super().__init__(*arguments)

    def parse_request(self):
        if not super().parse_request():
            return False
        if status := self._owner.receive(self.command, self.path, self.headers["Range"]):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.send_error(status)
        return not status


class _QuietServer(ThreadingHTTPServer):
    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a client hangs up once it has its range
            super().handle_error(request, address)


class Servers(BaseManager):
    """Keeps them in another process, as pyarrow holds the GIL while it waits for a GCS file to open."""


class Remote(BaseProxy):
    """Beam replaces the default proxy, which then cannot be pickled."""

    def __getattr__(self, name):
        return lambda *arguments, **options: self._callmethod(name, arguments, options)


Servers.register("s3", S3, Remote)
Servers.register("gs", Gcs, Remote)
