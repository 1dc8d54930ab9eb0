"""The GPU's code paths on a CPU: the same code for a thread, with one thread running at a time.

A warp's threads take turns. Each runs from one barrier to its next, on a stack of its own. A launch
of groups is made twice, forwards and backwards, so that a missing barrier changes the result.
"""

import functools
import threading

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

from cbwk_jax.kernel import GpuKernel
from cbwk_jax.kernel.cache import cached
from cbwk_jax.kernel.cpu import native
from cbwk_jax.kernel.gpu import launch as launching
from cbwk_jax.kernel.gpu.warps import WARP
from cbwk_jax.runners import devices

POISON, MARGIN = 0xFF, 256  # those bytes make NaNs; the margins show a write out of bounds
_STACK = 2**21  # bytes
# What a thread is doing, the barriers that it met, and where it and the scheduler go on.
_THREAD = np.dtype(
    [("number", "i8"), ("stack", "i8"), ("stage", "i8"), ("barriers", "i8"), ("masks", "i8")]
    + [("unused", "i8", 3), ("own", "u1", 512), ("scheduler", "u1", 512)]
)
# As the card divides: by a reciprocal, which is scaled where it would be subnormal.
_ARITHMETIC = """
define internal float @gpu.divide(float %x, float %y) {
  %is.large = fcmp ogt float %y, 0x47D0000000000000
  %is.low = fcmp olt float %y, 0xC7D0000000000000
  %is.far = or i1 %is.large, %is.low
  %scale = select i1 %is.far, float 0.25, float 1.0
  %top = fmul float %x, %scale
  %bottom = fmul float %y, %scale
  %inverse = fdiv float 1.0, %bottom
  %z = fmul float %top, %inverse
  ret float %z
}
define internal float @gpu.reciprocal(float %x) {
  %z = fdiv float 1.0, %x
  ret float %z
}
declare float @llvm.sqrt.f32(float)
define internal float @gpu.sqrt(float %x) {
  %z = call float @llvm.sqrt.f32(float %x)
  ret float %z
}"""
# Stacks are aligned to their size, and begin with their thread, so a barrier can find it.
_SCHEDULER = """
%Thread = type {{i64, ptr, i64, i64, i64, [3 x i64], [512 x i8], [512 x i8]}}
declare i32 @_setjmp(ptr) returns_twice
declare void @_longjmp(ptr, i32) noreturn
declare void @llvm.stackrestore.p0(ptr)
declare ptr @llvm.returnaddress(i32)

define internal void @gpu.barrier(i32 %mask) noinline convergent {{
  %local = alloca i8
  %address = ptrtoint ptr %local to i64
  %bottom = and i64 %address, -{stack}
  %head = inttoptr i64 %bottom to ptr
  %thread = load ptr, ptr %head
  %barriers = getelementptr %Thread, ptr %thread, i64 0, i32 3
  %caller = call ptr @llvm.returnaddress(i32 0)
  %site = ptrtoint ptr %caller to i64
  %earlier = load i64, ptr %barriers
  %spread = mul i64 %earlier, 1000003
  %path = add i64 %spread, %site
  store i64 %path, ptr %barriers
  %masks = getelementptr %Thread, ptr %thread, i64 0, i32 4
  %named = load i32, ptr %masks
  %all.named = or i32 %named, %mask
  store i32 %all.named, ptr %masks
  %own = getelementptr %Thread, ptr %thread, i64 0, i32 6
  %is.back = call i32 @_setjmp(ptr %own) returns_twice
  %goes.on = icmp ne i32 %is.back, 0
  br i1 %goes.on, label %on, label %wait
wait:
  %scheduler = getelementptr %Thread, ptr %thread, i64 0, i32 7
  call void @_longjmp(ptr %scheduler, i32 1)
  unreachable
on:
  ret void
}}

define internal void @whole(ptr %thread, ptr %table, i64 %block) noinline {{
  %number = load i64, ptr %thread
{loads}
  call void @thread(i64 %block, i64 %number, {arguments})
  %stage = getelementptr %Thread, ptr %thread, i64 0, i32 2
  store i64 2, ptr %stage
  %scheduler = getelementptr %Thread, ptr %thread, i64 0, i32 7
  call void @_longjmp(ptr %scheduler, i32 1)
  unreachable
}}

; Its stage is 0 before it starts, 1 at a barrier, and 2 when it has ended.
define internal i64 @turn(ptr %thread, ptr %table, i64 %block) noinline "frame-pointer"="all" {{
  %at = getelementptr %Thread, ptr %thread, i64 0, i32 2
  %scheduler = getelementptr %Thread, ptr %thread, i64 0, i32 7
  %is.back = call i32 @_setjmp(ptr %scheduler) returns_twice
  %stage = load volatile i64, ptr %at
  %is.over = icmp ne i32 %is.back, 0
  br i1 %is.over, label %over, label %pick
pick:
  switch i64 %stage, label %over [i64 0, label %start  i64 1, label %resume]
start:
  store volatile i64 1, ptr %at
  %stack = getelementptr %Thread, ptr %thread, i64 0, i32 1
  %top = load ptr, ptr %stack
  call void @llvm.stackrestore.p0(ptr %top)
  call void @whole(ptr %thread, ptr %table, i64 %block)
  unreachable
resume:
  %own = getelementptr %Thread, ptr %thread, i64 0, i32 6
  call void @_longjmp(ptr %own, i32 1)
  unreachable
over:
  ret i64 %stage
}}

define internal void @work(ptr %table, i64 %block, ptr %threads) {{
entry:
  br label %next
next:
  %i = phi i64 [0, %entry], [%after, %next]
  %ended = phi i64 [0, %entry], [%in.a.row, %next]
  %place = urem i64 %i, {warp}
  %thread = getelementptr %Thread, ptr %threads, i64 %place
  %stage = call i64 @turn(ptr %thread, ptr %table, i64 %block)
  %has.ended = icmp eq i64 %stage, 2
  %more = add i64 %ended, 1
  %in.a.row = select i1 %has.ended, i64 %more, i64 0
  %after = add i64 %i, 1
  %again = icmp ult i64 %in.a.row, {warp}
  br i1 %again, label %next, label %done
done:
  ret void
}}"""

_OWN = threading.local()


class Race(AssertionError):
    """The threads of a group did not wait for each other as they must on a card."""


@functools.cache
def _function(source, n_pointers):
    places = range(n_pointers)
    loads = (
        f"%at{i} = getelementptr ptr, ptr %table, i64 {i}\n%p{i} = load ptr, ptr %at{i}"
        for i in places
    )
    arguments = ", ".join(f"ptr %p{i}" for i in places)
    scheduler = _SCHEDULER.format(
        loads="\n".join(loads), arguments=arguments, warp=WARP, stack=_STACK
    )
    whole, host = source + _ARITHMETIC + scheduler, native.host()
    return native.load(
        cached((whole, *native.settings(host)), lambda: native.machine_code(whole, host))
    )


def _threads():
    """A warp's, with their stacks. Each of the process's own threads has one set."""
    if not hasattr(_OWN, "threads"):
        _OWN.threads, _OWN.memory = np.zeros(WARP, _THREAD), np.empty((WARP + 1) * _STACK, np.uint8)
        stacks = _OWN.memory[-_OWN.memory.ctypes.data % _STACK :][: WARP * _STACK].view(np.int64)
        stacks[:: _STACK // 8] = _OWN.threads.ctypes.data + _THREAD.itemsize * np.arange(WARP)
        _OWN.threads["stack"] = stacks.ctypes.data + _STACK * np.arange(1, WARP + 1)
    return _OWN.threads


def _guarded(data):
    """Aligned to 16 bytes and to no more, as XLA may leave it."""
    raw = np.full(len(data) + 3 * MARGIN, POISON, np.uint8)
    whole = raw[(16 - raw.ctypes.data) % 32 :][: len(data) + 2 * MARGIN]
    whole[MARGIN:-MARGIN] = data
    return whole


def _check_barriers(threads, group):
    """On a card a group would hang if its threads met other barriers, or named other threads."""
    by_group = threads[threads["number"].argsort()].reshape(-1, group)
    own = (2**group - 1) << group * np.arange(len(by_group))[:, None]
    masks = np.where(by_group["barriers"], own, 0)
    if (by_group["barriers"] != by_group["barriers"][:, :1]).any() or (
        by_group["masks"] != masks
    ).any():
        raise Race("a group's threads met different barriers")


def run_threads(kernel, operands, n_blocks, order=range(WARP)):
    """The bytes of shared memory, of the operands and of `far`, after these threads have run."""
    code = kernel.rendered
    given = [np.frombuffer(np.asarray(x).tobytes(), np.uint8) for x in operands]
    near, far = (np.full(n, POISON, np.uint8) for n in (code.near_bytes, n_blocks * code.far_bytes))
    areas = [_guarded(data) for data in (near, *given, far)]
    table = np.array([area.ctypes.data + MARGIN for area in areas], np.int64)
    function, threads = _function(code.source, len(table)), _threads()
    threads["number"] = [*order, *sorted({*range(WARP)} - {*order})]
    for block in range(n_blocks):
        areas[0][MARGIN:-MARGIN] = POISON
        threads[["barriers", "masks"]] = 0
        threads["stage"] = np.where(np.arange(WARP) < len(order), 0, 2)
        function(table.ctypes.data, block, threads.ctypes.data)
        if kernel.group > 1:
            _check_barriers(threads[["number", "barriers", "masks"]], kernel.group)
    assert all(
        (area[:MARGIN] == POISON).all() and (area[-MARGIN:] == POISON).all() for area in areas
    )
    after = [area[MARGIN:-MARGIN] for area in areas]
    assert all(map(np.array_equal, after[1:], given[: 1 + len(code.reads)]))
    return after


def launch(kernel, operands, far):
    first = 1 + len(kernel.rendered.reads)

    def on_host(*arrays):
        orders = [range(WARP), range(WARP)[::-1]][: 1 + (kernel.group > 1)]
        after = [run_threads(kernel, arrays, far.shape[0], x)[1 + first : -1] for x in orders]
        if not all(map(np.array_equal, after[0], after[-1])):
            raise Race("the result depends on the order of the threads")
        pairs = zip(after[0], arrays[first:], strict=True)
        return [data.view(like.dtype).reshape(like.shape) for data, like in pairs]

    def fill(context, outputs, *arrays):
        for output, values in zip(outputs, on_host(*map(np.asarray, arrays)), strict=True):
            np.asarray(output)[...] = values

    if not any(isinstance(x, jax.core.Tracer) for x in operands):
        return on_host(*operands)
    # `pure_callback` can wait for ever when several devices call it at once.
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands[first:]]
    return buffer_callback(fill, shapes)(*operands)


def _not_for_a_cpu(*args, dependent=lax.platform_dependent, **branches):
    """As on a card, where only the kernel takes a CPU's branch."""
    return dependent(*args, **{k.replace("cpu", "cbwk_kernel"): f for k, f in branches.items()})


def pretend(patch):
    """From here on the CPU's devices take every path that a GPU's would."""
    patch.setattr(devices, "on_cpu", lambda devices: False)
    patch.setattr(launching, "compute_capability", lambda device: 9.0)
    patch.setattr(launching, "card_and_driver", lambda device: "emulated")
    patch.setattr(GpuKernel, "launch", launch)
    patch.setattr(lax, "platform_dependent", _not_for_a_cpu)
