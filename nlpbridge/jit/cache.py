"""Machine code of nlpbridge's own fixed routines, never of a user's problem, kept in the user's cache folder.

A file is named after all that its code was made from, so none is ever stale, and begins with a digest of that name and
its contents, so a damaged one is ignored. Without a readable or writable folder, the code is compiled in each process.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def key_of(*ingredients: object) -> str:
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()


def load(key: str) -> bytes | None:
    try:
        stored = (_folder() / key).read_bytes()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _digest(key, code) else None


def store(key: str, code: bytes) -> None:
    with suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=_folder(), delete=False) as file:
            file.write(_digest(key, code) + code)
        os.replace(file.name, _folder() / key)  # so that another process never reads half a file


def _folder() -> Path:
    return platformdirs.user_cache_path("nlpbridge")


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
