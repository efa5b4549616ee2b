"""The arena, the reuse plan, the memory pattern and glibc's heap, each beside the real one."""

import json
import os
import platform
import random
import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest

from liverange.runtimes.onnxruntime.allocators import runs
from liverange.runtimes.onnxruntime.allocators.bfc import BfcArena
from liverange.runtimes.onnxruntime.allocators.glibc import Heap
from liverange.runtimes.onnxruntime.allocators.pages import Pages
from liverange.runtimes.onnxruntime.session_run import SessionRun

from support.networks import Net, tangle, transformer
from support.sessions import planned, profiled

MIB = 2**20
with_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it needs glibc")

# A session's own arena, through the C API. The numbers are places in its table of functions.
REAL_ARENA = """
import ctypes as c, json, sys
library, model, traces = json.load(sys.stdin)
base = c.CDLL(library).OrtGetApiBase
base.restype = c.POINTER(c.CFUNCTYPE(c.POINTER(c.c_void_p), c.c_uint32))
table = base()[0](14)
def call(index, *given, gives=True):
    result = c.c_void_p()
    given = [*given, c.addressof(result)] if gives else given
    assert not c.CFUNCTYPE(c.c_void_p, *[c.c_void_p] * len(given))(table[index])(*given)
    return result.value
env, model, found = call(3, 4, b"test"), bytes.fromhex(model), []
for trace in traces:
    arena = call(131, call(8, env, model, len(model), call(10)), call(69, 1, 0))
    held = {}
    for slot, size in trace:
        if size:
            held[slot] = call(75, arena, size)
        else:
            call(76, arena, held[slot], gives=False)
    found.append(list(held.values()))
print(json.dumps(found))
"""

REAL_HEAP = """
import ctypes as c, json, sys
libc, trace, held, seen = c.CDLL(None), json.load(sys.stdin), {}, []
libc.malloc.restype = libc.memalign.restype = c.c_void_p
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
start = resident()
for slot, size, alignment in trace:
    if size:
        held[slot] = libc.memalign(alignment, size) if alignment else libc.malloc(size)
        c.memset(held[slot], 1, size)
    else:
        libc.free(c.c_void_p(held[slot]))
    seen.append(resident() - start)
print(json.dumps(seen))
"""


def in_process(script, given, **variables):
    command, env = [sys.executable, "-c", script], os.environ | variables
    done = subprocess.run(command, input=json.dumps(given), env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def random_trace(seed, bits, length=120):
    rng, trace, alive = random.Random(seed), [], []
    for slot in range(length):
        trace.append((slot, int(2 ** rng.uniform(*bits))))
        alive.append(slot)
        while len(alive) > 1 and rng.random() < 0.47:
            trace.append((alive.pop(rng.randrange(len(alive))), 0))
    return trace


@with_glibc
def test_the_arena_gives_the_real_ones_offsets():
    (library,) = Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so*")
    net = Net()
    model = net.model(net("Neg", net.input(1))).SerializeToString().hex()
    traces = [random_trace(seed, (4, 18 + seed)) for seed in range(11)]
    for trace, real in zip(traces, in_process(REAL_ARENA, [str(library), model, traces])):
        arena, held, starts = BfcArena(), {}, {}
        for slot, size in trace:
            if not size:
                arena.free(held[slot])
                continue
            count, held[slot] = len(arena.regions), arena.allocate(size)
            (region,) = (region for region in arena.regions if held[slot] in region)
            # Which of two equal free regions is taken depends on where the system put them.
            start, alike = (
                real[slot] - (held[slot] - region.start),
                starts.setdefault(len(region), []),
            )
            assert (start in alike) == (len(arena.regions) == count)
            alike.append(start)


@pytest.mark.parametrize("seed", range(10))
def test_touched_pages_are_those_of_a_set(seed):
    rng, pages, written = random.Random(seed), Pages(), set()
    for _ in range(40):
        address, size = (
            rng.randrange(-(2**18), 2**18),
            rng.choice([1, 4096, rng.randrange(1, 30000)]),
        )
        pages.touch(address, size)
        written.update(range(address // 4096, (address + size - 1) // 4096 + 1))
        assert pages.total == 4096 * len(written)
        assert pages.within(0, 2**17) == 4096 * len(written & set(range(32)))


def in_use(kernels):
    """The bytes that the arena has given out after each node, beyond the weights."""
    levels = [int(kernel["mem_bytes_requested_in_use"]) for kernel in kernels]
    weights = levels[0] - int(kernels[0]["mem_requested_in_use_delta"])
    return [level - weights for level in levels]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("family", [tangle, transformer])
def test_the_reuse_plan_and_the_pattern_are_the_sessions(family, seed, tmp_path):
    model, dims = family(seed, **({"transposes": False} if family is tangle else {}))
    usage = planned(model, dims).basis.usage
    run, count = SessionRun(usage.lifetimes), len(usage.lifetimes.steps)

    def held(step):
        alive = (b for b, m in run.allocations.items() if b.first <= step <= (m.last or count))
        return sum(-(-usage.number(buffer.size) // 64) * 64 for buffer in alive)

    real = in_use(profiled(model, dims, tmp_path, runs=2))
    assert list(map(held, range(count))) == real[:count]
    outputs = usage.bytes_of_tensors(usage.lifetimes.graph.outputs)
    assert runs.pattern_size(run.requests(usage.number)) == real[-1] - outputs


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("with_pattern", [True, False])
def test_the_regions_are_the_sessions(with_pattern, seed, tmp_path):
    model, dims = transformer(seed, scale=3)
    kernels = profiled(model, dims, tmp_path, runs=3, enable_mem_pattern=with_pattern)
    weights = int(kernels[0]["mem_arena_held"]) - int(kernels[0]["mem_arena_held_delta"])
    usage = planned(model, dims).basis.usage
    run = SessionRun(usage.lifetimes).requests(usage.number)
    arena = runs.replay([run] * 3, BfcArena(), with_pattern)
    assert sum(arena.sizes) == int(kernels[-1]["mem_arena_held"]) - weights


def replayed(trace, threshold=None):
    heap, held, seen = Heap(threshold), {}, []
    for slot, size, alignment in trace:
        if size:
            held[slot] = heap.allocate(size, alignment=alignment)
        else:
            heap.free(held[slot])
        seen.append(heap.resident)
    return seen


@with_glibc
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("alignment", [0, 64])
def test_the_heap_is_never_much_below_glibcs(alignment, seed):
    trace = [(*event, alignment) for event in random_trace(seed, (17, 23), 60)]
    real, ours = max(in_process(REAL_HEAP, trace)), max(replayed(trace))
    assert real * 0.97 <= ours <= real * (1.6 if alignment else 1.1)


@with_glibc
def test_with_a_fixed_threshold_the_heap_follows_glibcs_at_every_step():
    trace = [(*event, 64) for event in random_trace(0, (17, 23), 60)]
    real = in_process(REAL_HEAP, trace, MALLOC_MMAP_THRESHOLD_="65536")
    assert replayed(trace, 65536) == pytest.approx(real, abs=MIB)
