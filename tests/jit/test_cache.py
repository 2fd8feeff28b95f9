"""A missing, unusable, stale or damaged cache changes nothing but the time."""

import ctypes
import os

import pytest

from nlpbridge.jit import cache, llvm


def answer(number):
    code = llvm.Code(f"define i64 @answer() {{ ret i64 {number} }}", cached=True)
    return ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("answer"))()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_folder", lambda: tmp_path / "cache")
    return tmp_path / "cache"


def test_code_is_compiled_once_and_other_code_gets_another_file(folder, monkeypatch):
    assert (answer(1), answer(2)) == (1, 2) and len(list(folder.iterdir())) == 2
    monkeypatch.setattr(llvm, "_compile", None)
    assert (answer(1), answer(2)) == (1, 2)


@pytest.mark.parametrize("damage", [lambda own, other: own[:-9], lambda own, other: b"", lambda own, other: other])
def test_a_damaged_file_is_replaced(folder, damage):
    answer(1)
    [path] = folder.iterdir()
    answer(2)
    [other] = set(folder.iterdir()) - {path}
    whole = path.read_bytes()
    path.write_bytes(damage(whole, other.read_bytes()))
    assert answer(1) == 1 and path.read_bytes() == whole


def test_a_folder_that_cannot_be_made(folder):
    folder.write_text("a file is in the way")
    assert (answer(1), answer(1)) == (1, 1)


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX owners")
@pytest.mark.parametrize("fault", ["folder", "file", "owner"])
def test_code_that_another_user_could_have_written_is_not_loaded(folder, monkeypatch, fault):
    cache.store("key", b"code")
    assert cache.load("key") == b"code"
    if fault == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    else:
        (folder if fault == "folder" else folder / "key").chmod(0o770)
    assert cache.load("key") is None and answer(1) == 1


def test_a_user_without_a_home_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert answer(1) == 1 and not list(tmp_path.iterdir())
