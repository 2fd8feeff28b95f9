"""Machine code of nlpbridge's own fixed routines, never of a user's problem, kept in the user's cache folder.

A file is named after all that its code was made from, so none is ever stale, and begins with a digest of that name and
its contents, so a damaged one is ignored. Without a readable or writable folder, the code is compiled in each process.
The code is run, so a folder or a file that another user owns or may write counts as not there.
"""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def key_of(*ingredients: object) -> str:
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()


def load(key: str) -> bytes | None:
    try:
        _require_private(_folder().stat())
        with (_folder() / key).open("rb") as file:
            _require_private(os.fstat(file.fileno()))
            stored = file.read()
    except OSError:
        return None
    code = stored[_DIGEST_BYTES:]
    return code if stored[:_DIGEST_BYTES] == _digest(key, code) else None


def store(key: str, code: bytes) -> None:
    with suppress(OSError):
        _folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(_folder().stat())
        with tempfile.NamedTemporaryFile(dir=_folder(), delete=False) as file:
            file.write(_digest(key, code) + code)
        os.replace(file.name, _folder() / key)  # so that another process never reads half a file


def _folder() -> Path:
    with suppress(RuntimeError, KeyError):  # as in a container whose user has no home folder
        if (folder := platformdirs.user_cache_path("nlpbridge")).is_absolute():
            return folder
    raise FileNotFoundError("the user has no cache folder")


def _require_private(status: os.stat_result) -> None:
    """Windows has no such owners and modes, and keeps the user's cache folder private itself."""
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        raise PermissionError("another user may write there")


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
