"""What a job asks of S3, counted by the tests' server on loopback."""

import multiprocessing
import os

from job_speed import convert
from measuring import Settings, at_most, heading, row
from stores import Bucket, Servers

_JOBS = (1, 0.03), (1, 0.28), (1, 1), (40, 0.007)  # how many files, and the scale of each


def run(settings: Settings) -> None:
    columns = "MB out", "shards", "ranges read", "parts uploaded", "other requests", "others for each file and shard"
    heading("Requests to S3, for clicks", "input files", *columns, "over the first job's")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    with Servers(ctx=multiprocessing.get_context("spawn")) as servers:
        server, rates = servers.s3(), []
        os.environ.update(server.environment())
        for count, scale in _JOBS:
            bucket, content = Bucket({"s3": server}, "s3"), settings.file("clicks.parquet", scale).read_bytes()
            for index in range(count):
                bucket.put(f"in/{index}.parquet", content)
            server.reset()
            manifest = convert(f"{bucket.uri}/in", f"{bucket.uri}/out")
            requests, shards = server.requests(), len(manifest.shards)
            reads, parts = (sum(mark in request for request in requests) for mark in ("bytes=", "partNumber="))
            rates.append((others := len(requests) - reads - parts) / (count + shards))
            row(
                count,
                manifest.bytes // 10**6,
                shards,
                reads,
                parts,
                others,
                rates[-1],
                at_most(rates[-1] / rates[0], 1),
            )
