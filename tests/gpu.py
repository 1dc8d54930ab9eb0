"""The GPU's code paths on a CPU: the same per-thread code, called for one thread after another."""

import functools

import jax
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

from cbwk_jax.engine import devices
from cbwk_jax.kernel import GpuKernel, native
from cbwk_jax.kernel.cache import cached
from cbwk_jax.kernel.threads import WARP

POISON, MARGIN = 0xFF, 256  # those bytes make NaNs; the margins show a write out of bounds
_DRIVER = """
define internal void @work(ptr %table, i64 %n, ptr %near) {{
entry:
{loads}
  br label %next
next:
  %i = phi i64 [0, %entry], [%after, %next]
  %block = udiv i64 %i, {warp}
  %thread = urem i64 %i, {warp}
  call void @thread(i64 %block, i64 %thread, ptr %near, {arguments})
  %after = add i64 %i, 1
  %again = icmp ult i64 %after, %n
  br i1 %again, label %next, label %done
done:
  ret void
}}"""


@functools.cache
def _function(kernel):
    places = range(len(kernel.used_parameters))
    loads = (
        f"%at{i} = getelementptr ptr, ptr %table, i64 {i}\n%p{i} = load ptr, ptr %at{i}"
        for i in places
    )
    arguments = ", ".join(f"ptr %p{i}" for i in places)
    driver = _DRIVER.format(loads="\n".join(loads), arguments=arguments, warp=WARP)
    source, host = kernel.source + driver, native.host()
    return native.load(
        cached((source, *native.settings(host)), lambda: native.machine_code(source, host))
    )


def _guarded(data):
    """Aligned to 16 bytes and to no more, as XLA may leave it."""
    raw = np.full(len(data) + 3 * MARGIN, POISON, np.uint8)
    whole = raw[(16 - raw.ctypes.data) % 32 :][: len(data) + 2 * MARGIN]
    whole[MARGIN:-MARGIN] = data
    return whole


def run_threads(kernel, operands, n_blocks):
    """The bytes of shared memory, of the operands and of `far`, after every thread has run."""
    given = [np.frombuffer(np.asarray(x).tobytes(), np.uint8) for x in operands]
    near, far = (np.full(n, POISON) for n in (kernel.near_bytes, n_blocks * kernel.far_bytes))
    areas = [_guarded(data) for data in (near, *given, far)]
    near, *table = (area.ctypes.data + MARGIN for area in areas)
    table = np.array(table, np.int64)
    _function(kernel)(table.ctypes.data, n_blocks * WARP, near)
    assert all(
        (area[:MARGIN] == POISON).all() and (area[-MARGIN:] == POISON).all() for area in areas
    )
    after = [area[MARGIN:-MARGIN] for area in areas]
    assert all(map(np.array_equal, after[1:], given[: 1 + len(kernel.reads)]))
    return after


def launch(kernel, operands, far):
    first = 1 + len(kernel.reads)

    def on_host(*arrays):
        after = run_threads(kernel, arrays, far.shape[0])[1 + first : -1]
        pairs = zip(after, arrays[first:], strict=True)
        return [data.view(like.dtype).reshape(like.shape) for data, like in pairs]

    def fill(context, outputs, *arrays):
        for output, values in zip(outputs, on_host(*map(np.asarray, arrays)), strict=True):
            np.asarray(output)[...] = values

    if not any(isinstance(x, jax.core.Tracer) for x in operands):
        return on_host(*operands)
    # `pure_callback` can wait for ever when several devices call it at once.
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands[first:]]
    return buffer_callback(fill, shapes)(*operands)


def _not_for_a_cpu(*args, cpu=None, dependent=lax.platform_dependent, **others):
    return dependent(*args, **others) if len(others) > 1 else others["default"](*args)


def pretend(patch):
    """From here on the CPU's devices take every path that a GPU's would."""
    patch.setattr(devices, "on_cpu", lambda devices: False)
    patch.setattr(GpuKernel, "check", lambda kernel, device: None)
    patch.setattr(GpuKernel, "launch", launch)
    patch.setattr(lax, "platform_dependent", _not_for_a_cpu)
