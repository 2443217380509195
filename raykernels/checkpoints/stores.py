"""The cluster's store of chunks: a folder, or a bucket of S3. Each kernel has a prefix there. These methods block."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Protocol

from .. import paths
from ..errors import RayKernelsError
from ..wire.checkpoints import CHUNK_SIZE

S3 = "s3://"
_MOST_DELETED = 1000
"""S3 deletes at most this many objects in one request."""


class ChunkStore(Protocol):
    """Every method raises `RayKernelsError` if the store cannot be used."""

    def put(self, kernel: str, chunk: str, data: bytes) -> None: ...

    def get(self, kernel: str, chunk: str) -> bytes | None:
        """Return the stored bytes, unchecked, or None if there are none."""

    def sizes(self, kernel: str) -> dict[str, int]:
        """Return the size of everything under the kernel's prefix, by name."""

    def delete(self, kernel: str, names: Collection[str]) -> None: ...


@functools.cache
def open_store(place: str) -> ChunkStore:
    return S3Store(place) if place.startswith(S3) else FolderStore(Path(place))


def _unusable(place: object, cause: object) -> RayKernelsError:
    return RayKernelsError(f"The store of checkpoints, {place}, cannot be used: {str(cause).rstrip('.')}.")


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    @contextlib.contextmanager
    def _using(self, kernel: str) -> Iterator[Path]:
        try:
            os.stat(self._root)  # A share that is not mounted must not be made anew, nor read as an empty store.
            yield self._root / kernel
        except OSError as error:
            raise _unusable(self._root, error.strerror) from None

    def put(self, kernel: str, chunk: str, data: bytes) -> None:
        with self._using(kernel) as folder:
            paths.write_private(folder / chunk, data, durable=True)

    def get(self, kernel: str, chunk: str) -> bytes | None:
        with self._using(kernel) as folder, contextlib.suppress(FileNotFoundError), (folder / chunk).open("rb") as file:
            return file.read(CHUNK_SIZE + 1)
        return None

    def sizes(self, kernel: str) -> dict[str, int]:
        found = {}
        with self._using(kernel) as folder, contextlib.suppress(FileNotFoundError):
            for name in os.listdir(folder):
                with contextlib.suppress(FileNotFoundError):
                    found[name] = (folder / name).stat().st_size
        return found

    def delete(self, kernel: str, names: Collection[str]) -> None:
        with self._using(kernel) as folder:
            for name in names:
                (folder / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # It still has chunks.
                folder.rmdir()


class S3Store:
    """The keys and the endpoint come from the node's environment, as boto3 finds them. Kernels do not inherit them."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._bucket, _, prefix = url.removeprefix(S3).partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        try:
            import boto3
            from botocore.config import Config
        except ImportError:
            raise _unusable(url, "this node lacks boto3. Install raykernels[s3] on every node") from None
        with self._using():
            limits = Config(connect_timeout=5, read_timeout=30, retries={"mode": "standard", "total_max_attempts": 3})
            self._client = boto3.session.Session().client("s3", config=limits)

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            yield
        except (BotoCoreError, ClientError, OSError, ValueError) as error:
            raise _unusable(self._url, error) from None

    def _key(self, kernel: str, name: str) -> str:
        return f"{self._prefix}{kernel}/{name}"

    def put(self, kernel: str, chunk: str, data: bytes) -> None:
        with self._using():
            self._client.put_object(Bucket=self._bucket, Key=self._key(kernel, chunk), Body=data)

    def get(self, kernel: str, chunk: str) -> bytes | None:
        with self._using(), contextlib.suppress(self._client.exceptions.NoSuchKey):
            return self._client.get_object(Bucket=self._bucket, Key=self._key(kernel, chunk))["Body"].read()
        return None

    def sizes(self, kernel: str) -> dict[str, int]:
        prefix = self._key(kernel, "")
        with self._using():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            return {
                item["Key"].removeprefix(prefix): item["Size"] for page in pages for item in page.get("Contents", ())
            }

    def delete(self, kernel: str, names: Collection[str]) -> None:
        keys = [{"Key": self._key(kernel, name)} for name in names]
        with self._using():
            for start in range(0, len(keys), _MOST_DELETED):
                batch = {"Objects": keys[start : start + _MOST_DELETED], "Quiet": True}
                if errors := self._client.delete_objects(Bucket=self._bucket, Delete=batch).get("Errors"):
                    raise _unusable(self._url, errors[0].get("Message"))
