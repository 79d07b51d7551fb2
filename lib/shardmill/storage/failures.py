"""Turns a file system's errors into ones that give a cause and a remedy."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from shardmill.errors import StorageError, StorageFailedError

_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_SHORTEST_SECRET = 8  # stand-ins such as "test" are also ordinary words

# pyarrow gives a store's status only as text.
_DENIED = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|ExpiredToken|HTTP status 40[13]"
    r"|PERMISSION_DENIED|UNAUTHENTICATED|OAuth2 access token"
)
_UNAVAILABLE = re.compile(
    r"NETWORK_CONNECTION|SERVICE_UNAVAILABLE|SLOW_DOWN|INTERNAL_FAILURE|HTTP status 5[0-9]{2}|Retry policy exhausted"
)
_CREDENTIALS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE or the machine's role",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS or `gcloud auth application-default login`",
    "hdfs": "Check HADOOP_USER_NAME or the Kerberos ticket",
}
_ADDRESSES = {"s3": "AWS_ENDPOINT_URL", "gs": "STORAGE_EMULATOR_HOST", "hdfs": "the name node's address"}


@contextmanager
def reporting(path: str, action: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        scheme, is_uri, _ = path.partition("://")
        if is_uri and scheme in _CREDENTIALS:
            # Unchained, as a traceback would print the store's own words.
            raise _store_failure(error, scheme, path, action) from None
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise StorageFailedError(
            f"cannot {action} it: {reason}", "Check the path, its permissions and the free space.", path=path
        ) from error
    except pa.ArrowException as error:
        if not str(error).startswith("google::cloud::Status"):  # some of GCS's refusals are no OSError
            raise
        raise _store_failure(error, "gs", path, action) from None
    except UnicodeDecodeError as error:
        if action != "list":  # it is about a file's content
            raise
        name = bytes(error.object).rpartition(b"/")[2]
        raise StorageError(f"it holds a name that is not UTF-8: {name!r}", "Rename that file.", path=path) from None
    except UnicodeEncodeError as error:
        if error.object != path:
            raise
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise StorageError("this name is not UTF-8", "Rename it, or use a UTF-8 locale.", path=shown) from None


def is_denied(error: Exception) -> bool:
    return isinstance(error, PermissionError) or bool(_DENIED.search(str(error)))


def _store_failure(error: Exception, scheme: str, path: str, action: str) -> StorageFailedError:
    said = _without_secrets(str(error)).strip().removesuffix(".")
    if isinstance(error, FileNotFoundError):
        reason, remedy = "there is no such file", "Check the path."
    elif is_denied(error):
        reason = f"access is denied ({said})"
        remedy = f"{_CREDENTIALS[scheme]}, on every worker, and what those credentials may do here."
    elif _UNAVAILABLE.search(said):
        reason = f"the store is unreachable or kept failing ({said})"
        remedy = f"Check the network and {_ADDRESSES[scheme]}, and run the job again."
    else:
        reason, remedy = said, f"Check the path and {_ADDRESSES[scheme]}."
    return StorageFailedError(f"cannot {action} it: {reason}", remedy, path=path)


def _without_secrets(text: str) -> str:
    """Hide the AWS credentials in a message, since some stores and gateways quote the request that they refuse."""
    for name in _SECRETS:
        if len(secret := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(secret, f"<{name}>")
    return text
