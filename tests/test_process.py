"""Threads and Ctrl-C leave the process as it was."""

import gc
import inspect
import itertools
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import nlpbridge as nb
from nlpbridge import process
from nlpbridge.compiler import pipeline
from nlpbridge.compiler.capture import function
from nlpbridge.compiler.ir.graph import Graph
from nlpbridge.pytorch import patches, torch_internals


@pytest.fixture(autouse=True)
def without_others_finalizers():
    """Python drops a Ctrl-C that comes in a finalizer, or in Hypothesis's callback of the garbage collector."""
    callbacks, gc.callbacks[:] = list(gc.callbacks), []
    gc.collect()
    yield
    gc.callbacks[:] = callbacks


def interrupted(work, moment, within=lambda frame: True):
    """Run `work`, with Ctrl-C at the entry or exit of its call with this number. Says whether it got that far."""
    events, fired = itertools.count(), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and within(frame) and next(events) == moment:
            sys.setprofile(None)
            fired.append(True)
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(profile)
        work()
    except KeyboardInterrupt as error:
        fired.append(error)  # a cycle through this frame, as a notebook makes
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return bool(fired)


def state():
    dynamo = sys.modules.get("torch._dynamo")
    owners = torch.autograd.Function, type(torch.autograd.Function), torch.Tensor, torch.nn.Module
    return {
        "patches": ([dict(vars(owner)) for owner in owners], torch.cond, patches._running.mode),
        "modes": (torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()),
        "modes are on": torch._C._is_torch_function_enabled(),
        "lock": process._lock._is_owned(),
        "gradients": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "attention": (torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()),
        "compilers": (dynamo and dynamo.eval_frame._stance.stance, torch._C._get_graph_executor_optimize()),
        "python": (gc.isenabled(), list(warnings.filters), signal.getsignal(signal.SIGINT)),
    }


def switch():
    values = {"flag": "theirs"}
    setting = process.Setting(
        lambda: values["flag"], lambda _: values.update(flag="ours"), lambda found: values.update(flag=found)
    )
    return values, setting


def test_a_setting_lasts_until_its_last_holder_leaves():
    (values, setting), inside, may_leave = switch(), threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        process.holding(
            [setting],
            lambda: (pool.submit(process.holding, [setting], lambda: (inside.set(), may_leave.wait())), inside.wait()),
        )
        during = values["flag"]
        may_leave.set()
    assert (during, values["flag"]) == ("ours", "theirs")


def test_a_setting_is_restored_whenever_ctrl_c_comes():
    (values, setting), filters = switch(), list(warnings.filters)
    settings = [setting, process.ignoring_warnings(), process.NO_COLLECTIONS]
    for moment in itertools.count():
        if not interrupted(lambda: process.holding(settings, process.holding, settings, len, ""), moment):
            break
        assert (values["flag"], warnings.filters, gc.isenabled()) == ("theirs", filters, True), moment
    assert moment > 30 and process.holding(settings, values.get, "flag") == "ours"


def test_a_signal_waits_for_what_must_not_be_interrupted():
    steps = []
    assert interrupted(
        lambda: (process.uninterrupted(lambda: steps.append(1)), steps.append(2)),
        0,
        lambda f: f.f_code.co_name == "<lambda>" and f.f_back.f_code.co_name == "work",
    )
    assert steps == [1]


QUERY = torch.linspace(0, 1, 4).view(1, 1, 2, 2)


def attending(x):
    return torch.nn.functional.softplus(torch.nn.functional.scaled_dot_product_attention(QUERY * x, QUERY, QUERY)).sum()


def sweep(work, step):
    before = state()
    moment = 0
    while interrupted(work, moment):
        assert state() == before, f"after Ctrl-C at event {moment}"
        moment += step
    return moment


@pytest.mark.parametrize("gradients", [True, False])
def test_ctrl_c_at_any_moment_of_a_check_leaves_no_trace(gradients):
    problem = nb.Problem(attending, [0.1, 0.2])
    with torch.set_grad_enabled(gradients):
        assert sweep(problem.refresh, 1) > 20
        assert sweep(lambda: (problem._model.drop_notes(), problem.refresh()), 1) > 200
    assert problem.solve("BFGS", max_iter=2).fun < problem.objective(problem.x0)


def test_ctrl_c_at_any_moment_of_a_recording_or_an_eager_run_leaves_no_trace():
    capture = nb.Problem(attending, [0.1, 0.2])._model.capture
    [user], leaves = capture.plain.users, capture.plain.leaves(capture.start)
    assert sweep(lambda: function.capture(user, Graph(), leaves, [], pipeline._LOOSE), 11) > 1000
    assert sweep(lambda: user.with_autograd([leaves[0].requires_grad_()], []), 3) > 300


def test_ctrl_c_at_any_moment_of_an_evaluation_leaves_no_lock_taken():
    problem = nb.Problem(lambda x: x.square().sum(), [0.1, 0.2])
    locks = problem._model._lock, problem._model.engine.lock
    problem.gradient(problem.x0)
    for moment in itertools.count():
        if not interrupted(lambda: (problem.refresh(), problem.gradient(problem.x0)), moment):
            break
        assert not any(lock._is_owned() for lock in locks), moment
    assert moment > 20


def test_ctrl_c_between_the_entry_and_the_body_of_a_block_leaves_modes_on():
    def cut_short():
        torch_internals.no_function_modes().__enter__()
        raise KeyboardInterrupt

    before = state()
    with pytest.raises(KeyboardInterrupt):
        torch_internals.under_modes(torch.overrides.BaseTorchFunctionMode(), None, cut_short)
    assert state() == before


def test_threads_leave_no_trace():
    problems = [nb.Problem(attending, [0.1, 0.2], engine=engine) for engine in ("auto", "eager") * 2]
    problems[1].solve("BFGS", max_iter=1)
    before, interval = state(), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda problem: [problem.solve("BFGS", max_iter=1) for _ in range(10)], problems))
    finally:
        sys.setswitchinterval(interval)
    assert state() == before


def test_ctrl_c_while_compiling_does_not_crash_a_later_collection():
    code = f"""
import gc, itertools, signal, sys
from nlpbridge.jit.llvm import Code
{inspect.getsource(interrupted)}
gc.freeze()
for moment in itertools.count(0, 5):
    if not interrupted(lambda: Code("define void @f() {{ ret void }}") and None, moment):
        break
    gc.collect()
assert moment > 100
"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
