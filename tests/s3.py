"""An S3 server on loopback, with made-up keys, that can be told to be slow or to fail: moto, in its own process."""

import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
import urllib.request

SECRET = "made-up-secret-key"


class Server(contextlib.AbstractContextManager):
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0), backlog=128) as listener:
            self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.environment = environment(self.endpoint)
            command, variables = [sys.executable, __file__, str(listener.fileno())], os.environ | self.environment
            self._process = subprocess.Popen(
                command, env=variables, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
            )
        self._numbers = itertools.count()

    def __exit__(self, *_):
        self._process.kill()
        self._process.communicate()

    def _control(self, **settings):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.endpoint}/_control", json.dumps(settings).encode()) as reply:
            return json.load(reply)

    def misbehave(self, delay=0.0, failing=0.0, dropping=0.0, denied=None):
        """Wait before each reply, answer a share with 503, hang up on a share, or deny paths that hold some text."""
        self._control(delay=delay, failing=failing, dropping=dropping, denied=denied)

    def requests(self):
        """The method, path and range of each request since the last call."""
        return self._control()

    def new_bucket(self):
        return Bucket(self, f"bucket-{next(self._numbers)}")


class Bucket:
    """Its own client is boto3, which shares no code with trainkit's but botocore."""

    def __init__(self, server, name):
        import boto3

        keys = {"aws_access_key_id": "made-up", "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        self.server, self.name, self.client = server, name, boto3.client("s3", endpoint_url=server.endpoint, **keys)
        self.client.create_bucket(Bucket=name)

    def __str__(self):
        return f"s3://{self.name}"

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [each["Key"].removeprefix(prefix) for page in pages for each in page.get("Contents", [])]

    def __getitem__(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def __setitem__(self, key, contents):
        self.client.put_object(Bucket=self.name, Key=key, Body=contents)

    def fill(self, keys):
        """Make many empty objects, with one request."""
        self.server._control(fill=[self.name, keys])


def environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


def _serve(listener):
    import logging
    import threading

    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.moto_server.werkzeug_app import create_backend_app
    from moto.s3.models import s3_backends
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    storage, mood, seen, draw = create_backend_app("s3"), {}, [], random.Random(0)

    @Request.application
    def answer(request):
        if request.path == "/_control":
            mood.update(json.loads(request.get_data()))
            name, keys = mood.pop("fill", (None, ()))
            for key in keys:
                s3_backends[DEFAULT_ACCOUNT_ID]["aws"].put_object(name, key, b"")
            told, seen[:] = json.dumps(seen), []
            return Response(told)
        seen.append([request.method, request.path, request.headers.get("Range")])
        time.sleep(mood.get("delay", 0))
        if draw.random() < mood.get("dropping", 0):
            request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            return Response()
        is_denied = mood.get("denied") and mood["denied"] in request.path
        if is_denied or draw.random() < mood.get("failing", 0):
            request.get_data()
            code, status = ("AccessDenied", 403) if is_denied else ("ServiceUnavailable", 503)
            return Response(f"<Error><Code>{code}</Code><Message>{code}</Message></Error>", status)
        return storage

    logging.getLogger("werkzeug").disabled = True
    threading.Thread(
        target=make_server("127.0.0.1", 0, answer, threaded=True, fd=listener).serve_forever, daemon=True
    ).start()
    sys.stdin.read()  # until the tests end


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
