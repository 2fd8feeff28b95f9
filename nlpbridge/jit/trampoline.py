"""The way from Python into native code.

A small problem's kernels take less time than Python needs to check an array and ask for its address.
So `run_job` is a built-in function that does both itself, from the fields that NumPy's C interface
lays down, and returns False, having done nothing, unless both arrays are contiguous float64 vectors
of the right lengths.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from nlpbridge.jit.llvm import Code
from nlpbridge.nlp import Vector

HEADER_BYTES = object.__basicsize__  # of every Python object; the address of its type ends them
TYPE_OFFSET = HEADER_BYTES - ctypes.sizeof(ctypes.c_void_p)
_HEADER = f"[{HEADER_BYTES} x i8]"
CONTIGUOUS_AND_ALIGNED, _WRITABLE = 0x101, 0x400
_METH_FASTCALL = 0x80
_NEW_BOOL = ctypes.cast(ctypes.pythonapi.PyBool_FromLong, ctypes.c_void_p).value

_ASSEMBLY = f"""
; data, dimensions' count, dimensions, strides, base, dtype, flags
%Array = type {{{_HEADER}, ptr, i32, ptr, ptr, ptr, ptr, i32}}
; scalar type, kind, character code, byte order
%Dtype = type {{{_HEADER}, ptr, i8, i8, i8}}
; entry, argument table, begin, end
%Call = type {{ptr, ptr, i64, i64}}
; point, its length, the output's length, progress, calls, their number, how many are shared
%Job = type {{ptr, i64, i64, ptr, ptr, i64, i64}}

declare i32 @memcmp(ptr, ptr, i64)
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)

define internal ptr @data(ptr %array) {{
  %field = getelementptr %Array, ptr %array, i32 0, i32 1
  %data = load ptr, ptr %field
  ret ptr %data
}}

define internal i1 @fits(ptr %object, i64 %length, i32 %wanted) {{
  %type_field = getelementptr i8, ptr %object, i64 {TYPE_OFFSET}
  %type = load i64, ptr %type_field
  %is_array = icmp eq i64 %type, {id(np.ndarray)}
  br i1 %is_array, label %array, label %no
array:
  %fields = load %Array, ptr %object
  %axes = extractvalue %Array %fields, 2
  %is_vector = icmp eq i32 %axes, 1
  br i1 %is_vector, label %vector, label %no
vector:
  %shape = extractvalue %Array %fields, 3
  %size = load i64, ptr %shape
  %dtype_at = extractvalue %Array %fields, 6
  %dtype = load %Dtype, ptr %dtype_at
  %code = extractvalue %Dtype %dtype, 3
  %order = extractvalue %Dtype %dtype, 4
  %flags = extractvalue %Array %fields, 7
  %held = and i32 %flags, %wanted
  %right_size = icmp eq i64 %size, %length
  %is_double = icmp eq i8 %code, {ord("d")}
  %is_native = icmp ne i8 %order, {ord(">" if sys.byteorder == "little" else "<")}
  %right_flags = icmp eq i32 %held, %wanted
  %right_type = and i1 %is_double, %is_native
  %right_layout = and i1 %right_size, %right_flags
  %right = and i1 %right_type, %right_layout
  ret i1 %right
no:
  ret i1 false
}}

define void @run(ptr %calls, i64 %count, ptr %out_array) {{
  %out = call ptr @data(ptr %out_array)
  call void @run_calls(ptr %calls, i64 %count, ptr %out)
  ret void
}}

define internal void @run_calls(ptr %calls, i64 %count, ptr %out) {{
entry:
  br label %top
top:
  %k = phi i64 [0, %entry], [%next, %body]
  %more = icmp slt i64 %k, %count
  br i1 %more, label %body, label %done
body:
  %at = getelementptr %Call, ptr %calls, i64 %k
  %call = load %Call, ptr %at
  %function = extractvalue %Call %call, 0
  %table = extractvalue %Call %call, 1
  %begin = extractvalue %Call %call, 2
  %end = extractvalue %Call %call, 3
  call i64 %function(ptr %table, i64 %begin, i64 %end, ptr %out)
  %next = add i64 %k, 1
  br label %top
done:
  ret void
}}

define ptr @run_job(ptr %self, ptr %arguments, i64 %argument_count) {{
  %given = load [3 x ptr], ptr %arguments
  %words = extractvalue [3 x ptr] %given, 0
  %x_array = extractvalue [3 x ptr] %given, 1
  %out_array = extractvalue [3 x ptr] %given, 2
  %job_at = call ptr @data(ptr %words)
  %job = load %Job, ptr %job_at
  %length = extractvalue %Job %job, 1
  %size = extractvalue %Job %job, 2
  %x_fits = call i1 @fits(ptr %x_array, i64 %length, i32 {CONTIGUOUS_AND_ALIGNED})
  %out_fits = call i1 @fits(ptr %out_array, i64 %size, i32 {CONTIGUOUS_AND_ALIGNED | _WRITABLE})
  %both_fit = and i1 %x_fits, %out_fits
  br i1 %both_fit, label %run, label %answer
run:
  %x = call ptr @data(ptr %x_array)
  %out = call ptr @data(ptr %out_array)
  call void @run_unchecked_job(ptr %job_at, ptr %x, ptr %out)
  br label %answer
answer:
  %truth = zext i1 %both_fit to i64
  %result = call ptr inttoptr (i64 {_NEW_BOOL} to ptr)(i64 %truth)
  ret ptr %result
}}

define void @run_unchecked_job(ptr %job_at, ptr %x, ptr %out) {{
  %job = load %Job, ptr %job_at
  %point = extractvalue %Job %job, 0
  %length = extractvalue %Job %job, 1
  %progress = extractvalue %Job %job, 3
  %calls = extractvalue %Job %job, 4
  %count = extractvalue %Job %job, 5
  %shared = extractvalue %Job %job, 6
  %bytes = shl i64 %length, 3
  %order = call i32 @memcmp(ptr %point, ptr %x, i64 %bytes)
  %same = icmp eq i32 %order, 0
  br i1 %same, label %resume, label %move
move:
  call void @llvm.memmove.p0.p0.i64(ptr %point, ptr %x, i64 %bytes, i1 false)
  store i64 0, ptr %progress
  br label %resume
resume:
  %done = load i64, ptr %progress
  %ahead = icmp sgt i64 %done, %shared
  %first = select i1 %ahead, i64 %shared, i64 %done
  %rest = getelementptr %Call, ptr %calls, i64 %first
  %left = sub i64 %count, %first
  call void @run_calls(ptr %rest, i64 %left, ptr %out)
  %reached = select i1 %ahead, i64 %done, i64 %shared
  store i64 %reached, ptr %progress
  ret void
}}
"""


class _MethodDefinition(ctypes.Structure):
    _fields_ = [
        ("name", ctypes.c_char_p),
        ("entry", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


class Runtime(NamedTuple):
    run: Callable[[int, int, Vector], None]  # the address of a table of calls, their number, and the output
    run_job: Callable[[np.ndarray, Any, Any], bool]  # a Job's words, the point, and the output
    run_unchecked_job: int  # the address of a C function that takes pointers to the same three


@cache
def runtime() -> Runtime:
    code, pointer, python_object = Code(_ASSEMBLY), ctypes.c_void_p, ctypes.py_object
    definition = _MethodDefinition(b"run_job", code.address("run_job"), _METH_FASTCALL, None)
    # Python reads the definition when it frees the function, even at exit, so it must never be freed itself.
    ctypes.PYFUNCTYPE(None, python_object)(("Py_IncRef", ctypes.pythonapi))((code, definition))
    new_function = ctypes.PYFUNCTYPE(python_object, pointer, pointer, pointer)(("PyCFunction_NewEx", ctypes.pythonapi))
    run = ctypes.PYFUNCTYPE(None, pointer, ctypes.c_int64, python_object)(code.address("run"))
    return Runtime(run, new_function(ctypes.addressof(definition), None, None), code.address("run_unchecked_job"))


def as_vector(value: Any, length: int, name: str) -> Vector:
    """A copy that native code accepts."""
    array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
    is_real = array.dtype.kind in "biuf" or (
        array.dtype.kind == "O" and all(hasattr(v, "__float__") for v in array.flat)
    )
    if not is_real or array.shape != (length,):
        raise ValueError(f"{name} must be a real vector of length {length}, not {array.dtype} of shape {array.shape}.")
    return np.array(array, np.float64, order="C")
