"""A store under a prefix of an S3 bucket. An object appears whole, so no rename is needed."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from cryobench.config import S3Settings
from cryobench.core.errors import StoreError
from cryobench.core.hashing import content_key
from cryobench.storage.folder import FolderStore, cache_folder
from cryobench.storage.store import Store

ATTEMPTS = 6
# Larger files go up in parts of this size, several at once.
PART_BYTES = 2**24
ABSENT = ("404", "NoSuchKey", "NotFound")
DENIED = ("403", "AccessDenied", "InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken")
CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or your AWS profile"
CHECKSUM_VARIABLES = ("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION")


def checksum_settings(endpoint: str | None) -> dict[str, str]:
    """The AWS variables that a server needs, of those which the user has not set.

    Some servers other than Amazon's refuse boto3's checksums, or store them inside the object.
    """
    if not endpoint or re.search(r"\.amazonaws\.com(\.cn)?$", urlparse(endpoint).hostname or ""):
        return {}
    return {name: "when_required" for name in CHECKSUM_VARIABLES if name not in os.environ}


class BucketStore(Store):
    """A store that laptops and pods can share. What is memory-mapped is copied to the cache."""

    def __init__(self, url: str, settings: S3Settings) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._settings = settings
        self._copies = FolderStore(cache_folder() / "s3" / content_key(self._bucket, self._prefix))

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        attempts, session = int(os.environ.get("AWS_MAX_ATTEMPTS", ATTEMPTS)), boto3.Session()

        def connect(**options: str) -> Any:
            return session.client(
                "s3",
                endpoint_url=self._settings.endpoint,
                region_name=self._settings.region,
                config=Config(
                    retries={"mode": "standard", "total_max_attempts": attempts},
                    connect_timeout=10,
                    max_pool_connections=32,
                    **options,
                ),
            )

        # Only a client knows the endpoint that a variable or a profile gives.
        client = connect()
        if needed := checksum_settings(client.meta.endpoint_url):
            client = connect(**{k.removeprefix("AWS_").lower(): v for k, v in needed.items()})
        # HEAD gives 404 for an absent bucket too, which would look like an empty store.
        client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)
        return client

    def __getstate__(self) -> dict[str, Any]:
        """Another process makes a client of its own."""
        return {name: value for name, value in vars(self).items() if name != "_client"}

    def address(self, name: str = "") -> str:
        return f"s3://{self._bucket}/{self._prefix}{name}"

    def relative(self, folder: Path) -> str:
        # Laptops and pods keep one study in different folders.
        return ""

    def size(self, name: str) -> int | None:
        head = self._if_present("head_object", name)
        return head and head["ContentLength"]

    def revision(self, name: str) -> str | None:
        head = self._if_present("head_object", name)
        return head and head["ETag"]

    def sizes(self, folder: str) -> dict[str, int]:
        with self._explained("list", folder):
            paginator = self._client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/")
            found = [entry for page in pages for entry in page.get("Contents", ())]
        return {entry["Key"].removeprefix(self._prefix): entry["Size"] for entry in found}

    def read_bytes(self, name: str) -> bytes | None:
        found = self._if_present("get_object", name)
        with self._explained("read", name):
            return found and found["Body"].read()

    def local_path(self, name: str) -> Path:
        head = self._if_present("head_object", name)
        if head is None:
            raise StoreError(f"{self.address(name)} is absent")
        is_current = self._copies.read_bytes(f"{name}.etag") == head["ETag"].encode()
        if not is_current or self._copies.size(name) != head["ContentLength"]:
            with self._copies.writing(name) as scratch:
                self._download(name, scratch)
            self._copies.write_bytes(f"{name}.etag", head["ETag"].encode())
        return self._copies.local_path(name)

    def drop_copy(self, name: str) -> bool:
        self._copies.delete(f"{name}.etag")
        return True

    @contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with self._scratch() as scratch:
            if self.size(name) is not None:
                self._download(name, scratch)
            yield scratch

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        from boto3.s3.transfer import TransferConfig

        parts = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES)
        with self._explained("write", name), self._scratch() as scratch:
            yield scratch
            self._client.upload_file(str(scratch), self._bucket, self._prefix + name, Config=parts)

    def write_bytes(self, name: str, content: bytes) -> None:
        with self._explained("write", name):
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=content)

    def delete(self, name: str) -> None:
        self._if_present("delete_object", name)

    def snapshot(self) -> Store:
        return _Listed(self)

    def _download(self, name: str, target: Path) -> None:
        with self._explained("read", name):
            self._client.download_file(self._bucket, self._prefix + name, str(target))

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        # Not /tmp, which is often small or held in memory.
        self._copies.folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._copies.folder, prefix=".") as folder:
            yield Path(folder) / "file"

    def _if_present(self, operation: str, name: str) -> Any:
        from botocore.exceptions import ClientError

        with self._explained("reach", name):
            request = getattr(self._client, operation)
            try:
                return request(Bucket=self._bucket, Key=self._prefix + name)
            except ClientError as error:
                if error.response["Error"]["Code"] in ABSENT:
                    return None
                raise

    @contextmanager
    def _explained(self, action: str, name: str) -> Iterator[None]:
        from boto3.exceptions import Boto3Error
        from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError

        try:
            yield
        except (ClientError, BotoCoreError, Boto3Error, OSError) as error:
            code = error.response["Error"]["Code"] if isinstance(error, ClientError) else ""
            if code in DENIED or isinstance(error, NoCredentialsError):
                cause = f"access is denied ({code or 'no credentials'}). {CREDENTIALS}"
            elif code == "NoSuchBucket":
                cause = f"there is no bucket {self._bucket}. Create it, or check s3.endpoint"
            else:
                cause = str(error)
            raise StoreError(f"cannot {action} {self.address(name)}: {cause}") from error


class _Listed(BucketStore):
    """Answers from one listing of each top folder, in place of a request for every key."""

    def __init__(self, store: BucketStore) -> None:
        vars(self).update(vars(store))
        self._store = store
        self._listings: dict[str, dict[str, int]] = {}

    @property
    def _client(self) -> Any:
        return self._store._client

    def size(self, name: str) -> int | None:
        return self._listing(name).get(name)

    def sizes(self, folder: str) -> dict[str, int]:
        return {n: size for n, size in self._listing(folder).items() if n.startswith(f"{folder}/")}

    def _listing(self, name: str) -> dict[str, int]:
        if (top := name.partition("/")[0]) not in self._listings:
            self._listings[top] = super().sizes(top)
        return self._listings[top]

    def read_bytes(self, name: str) -> bytes | None:
        return None if self.size(name) is None else super().read_bytes(name)
