"""A missing, unusable, stale or damaged cache changes nothing but the time."""

import ctypes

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
