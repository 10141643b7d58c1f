"""Control flow, warps, memory checks and counts of the interpreter. Each kernel's body starts on line 2."""

import re

import numpy as np
import pytest
from cuda_runs import compiled, run

from hwbed import InputError
from hwbed.emu.cuda.device import Call, KernelFault, Struct
from hwbed.emu.ptx import machine
from hwbed.emu.ptx.interpreter import Interpreter

T = np.arange(64)
MACROS = r"""
#define COPY(to, from) asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" \
  :: "r"(unsigned(__cvta_generic_to_shared(to))), "l"(from) : "memory")
#define WAIT(n) asm volatile("cp.async.wait_group " #n ";" ::: "memory")
#define S(i) const_cast<int*>(s + (i))
"""


def launch(body, prelude="", block=64, **options):
    """`a` counts up from 0 to 63, and `b` is returned."""
    head = "__global__ void k(int* a, int* b, int n) { __shared__ volatile int s[2048]; int t = threadIdx.x;"
    a, b = np.arange(64, dtype=np.int32), np.zeros(64, np.int32)
    source = f"{MACROS}{prelude}\n#line 1\n{head}\n{body}\n}}"
    return b, run(source, a, b, np.int32(5), block=block, **options)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for (int i = 0; i < t; ++i) b[t] += a[i];", T * (T - 1) // 2),
        ("int x[8]; for (int i = 0; i < 8; ++i) x[i] = a[i] * t; b[t] = x[(t + n) % 8];", (T + 5) % 8 * T),
        ("s[t] = t; __syncthreads(); b[t] = s[63 - t];", 63 - T),
        ("s[t] = t; __syncwarp(); b[t] = s[t ^ 5];", T ^ 5),
        ("s[t] = t; __syncwarp(t & 16 ? 0xFFFF0000 : 0xFFFF); b[t] = s[t ^ 1];", T ^ 1),
        ("if (t > 39) return; s[t] = t; __syncthreads(); b[t] = s[39 - t];", np.maximum(39 - T, 0)),
        ("if (__builtin_expect(t > 39, 0)) { a[t] = 0; return; } __syncthreads(); b[t] = 1;", T < 40),
        (
            "if (t % 2) { s[t] = t; __syncwarp(); b[t] = s[t ^ 1]; }"
            "else { s[t] = a[t]; __syncwarp(); b[t] = s[t + 1]; a[t] = 0; }",
            T ^ 1,
        ),
        ("while (atomicCAS(a, 0, 1)) {} b[t] = ((volatile int*)a)[1]++; atomicExch(a, 0);", T + 1),
        ('asm("lop3.b32 %0, %1, 6, 64, (0xf0 & 0xcc) | 0xaa;" : "=r"(b[t]) : "r"(t));', T & 6 | 64),
        ("s[0] = n; __syncthreads(); b[t] = s[0];", 5),
        ("s[0] = 0; __syncthreads(); while (s[0] != t) {} b[t] = atomicAdd(S(0), 1);", T),
        ("s[0] = n; b[t] = s[0]; s[0] = n;", 5),
        ("COPY(S(t / 2), a + t / 2); WAIT(0); __syncthreads(); b[t] = s[t / 2];", T // 2),
        ("if (!t) s[0] = 1; __syncthreads(); atomicAdd(S(0), t); __syncthreads(); b[t] = s[0];", 2017),
        (
            "b[atomicAdd(a, 1)] = 7; __syncthreads(); atomicMax(b + t % 2, t + 7); atomicCAS(b + 9, 7, 1);",
            [69, 70] + [7] * 7 + [1] + [7] * 54,
        ),
        (
            "s[t] = 3; __syncthreads(); int* volatile p = t % 2 ? S(t) : a + t; b[t] = *p;",
            np.where(T % 2, 3, T),
        ),
        ("COPY(S(t), a + t); COPY(S(64 + t), a); WAIT(1); __syncthreads(); b[t] = s[63 - t];", 63 - T),
        ("b[t] = __shfl_sync(~0u, t, 3, 8);", T // 8 * 8 + 3),
        ("b[t] = __shfl_up_sync(~0u, t, 2, 16);", np.where(T % 16 < 2, T, T - 2)),
        ("b[t] = __shfl_down_sync(~0u, t, n);", np.where(T % 32 > 26, T, T + 5)),
        ("if (t % 2) b[t] = __shfl_xor_sync(0xAAAAAAAA, t, 2);", (T ^ 2) * (T % 2)),
        ("b[t] = __ballot_sync(~0u, t % 3 == 0 && t % 32 < 8);", np.repeat([0b1001001, 0b10010010], 32)),
        ("b[t] = __any_sync(~0u, t == 40) + 2 * __all_sync(~0u, t < 40);", np.repeat([2, 1], 32)),
        (
            "b[t] = __reduce_add_sync(~0u, t) + __reduce_min_sync(~0u, -t);",
            np.repeat([496 - 31, 1520 - 63], 32),
        ),
        ("b[t] = __syncthreads_count(t % 4) + __syncthreads_or(t == 9) + __syncthreads_and(t);", 49),
        (
            "b[t] = __fns(0xAAAAAAAA, 3, t % 4 - 1) + 100 * __fns(5, 1, -t % 3);",
            [3, 3, 3, 5] * 16 - 100 * (T % 3 != 1),
        ),
        ("if (t % 32 < 3) b[t] = __activemask();", 7 * (T % 32 < 3)),
        ('b[t] = twice(t) + twice(pointer[t % 4]); if (t == n) printf("%d", t);', 2 * T + 2 * (T % 4 + 10)),
        (
            "switch (t % 8) {"
            + "".join(
                f"case {i}: atomicAdd(b + t, a[{i * i}] << {i}); {'a[60] = 0;' * (i % 2)} break;"
                for i in range(8)
            )
            + "}",
            (T % 8) ** 2 << T % 8,
        ),
    ],
)
def test_right_kernels(body, expected, architecture):
    prelude = (
        "__constant__ int table[] = {10, 11, 12, 13}; __device__ const int* pointer = table;"
        "__device__ __noinline__ int twice(int x) { if (x > 99) return 0; return 2 * x; }"
    )
    np.testing.assert_array_equal(launch(body, prelude, architecture=architecture)[0], expected)


def test_indices_in_three_dimensions_over_several_batches():
    source = """__device__ int seen; __global__ void k(int* a) {
      const int block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
      const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
      a[block * 105 + thread] = atomicAdd(&seen, 1); }"""
    a = np.zeros(4 * 5 * 6 * 105, np.int32)
    run(source, a, grid=(4, 5, 6), block=(3, 5, 7))
    np.testing.assert_array_equal(a, np.arange(len(a)))


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_gives_each_lane_its_pair(transposed):
    source = """__global__ void k(uint4* a, uint2* b) { __shared__ uint4 rows[16]; const int t = threadIdx.x;
      if (t < 16) rows[t] = a[t];
      __syncwarp();
      asm volatile("ldmatrix.sync.aligned.m8n8.x2TRANS.shared.b16 {%0, %1}, [%2];"
                   : "=r"(b[t].x), "=r"(b[t].y) : "r"(unsigned(__cvta_generic_to_shared(rows + t)))); }"""
    tiles, b = np.arange(128, dtype=np.uint16).reshape(2, 8, 8), np.zeros((32, 2, 2), np.uint16)
    run(source.replace("TRANS", ".trans" * transposed), tiles, b)
    for lane, tile, i in np.ndindex(b.shape):
        assert b[lane, tile, i] == (tiles[tile].T if transposed else tiles[tile])[lane // 4, lane % 4 * 2 + i]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "b[t] =\n a[t + 1];",
            "out-of-bounds access at test.cu, line 3: thread 63*reads 4 bytes at offset 256 of `a`",
        ),
        ("b[t - n] = 0;", "line 2: thread 0 of block 0 writes 4 bytes at offset -20 of `b`"),
        ("s[t * 33] = 0;", "thread 63 of block 0 writes 4 bytes at offset 8,316 of `s`, which has 8,192"),
        ("extern __shared__ int d[]; d[t] = 0;", "out-of-bounds*`d`, which has 0"),
        ("int x[4] = {a[0], a[1], a[2], a[3]}; b[t] = x[n];", "out-of-bounds*offset 20"),
        ("b[t] = *(int*)size_t(a[0]);", "address 0x0, which is in no buffer"),
        (
            "*(int2*)b = *(int2*)(a + n);",
            "misaligned access at test.cu, line 2*offset 20 of `a`*multiple of 8",
        ),
        (
            "if (t) s[t] = 1; __syncthreads();\n b[t] = s[t];",
            "read of unwritten memory at test.cu, line 3: thread 0",
        ),
        (
            "s[t] = t;\n b[t] = s[63 - t];",
            "race at test.cu, line 3*which thread 63 writes at test.cu, line 2",
        ),
        ("s[t] = t; b[t] = s[t ^ 1];", "race*no barrier"),
        ("s[t] = t; __syncwarp(); b[t] = s[t ^ 32];", "race"),
        ("s[t] = t; __syncwarp(t & 16 ? 0xFFFF0000 : 0xFFFF); b[t] = s[t ^ 16];", "race"),
        (
            "s[t] = t; __syncthreads(); b[t] = s[0];\n if (!t) s[0] = 9;",
            "race at test.cu, line 3*thread 63 reads",
        ),
        ("s[t] = t; __syncthreads(); b[t] = s[0]; if (t == 63) s[0] = 9;", "race*thread 0 reads"),
        ("COPY(S(t / 2), a + t);", "race*thread 1 of block 0 copies to"),
        ("s[t] = 1; __syncthreads(); b[t] = s[t ^ 1]; s[t] = 1;", "race*thread 1 reads"),
        ("s[t / 2] = t;", "race*thread 1 of block 0 writes*thread 0 writes"),
        ("if (!t) s[0] = 0; atomicAdd(S(0), 1);", "race*updates"),
        ("s[t] = 0; __syncthreads(); atomicAdd(S(0), 1); if (t == 63) b[0] = s[0];", "race*thread 0 updates"),
        ("COPY(S(t), a + t); __syncthreads(); b[t] = s[t];", "race*no cp.async wait"),
        ("COPY(S(t), a + t); COPY(S(64 + t), a); WAIT(1); b[t] = s[64 + t];", "race*no cp.async wait"),
        ("COPY(S(t), a + t); __syncthreads(); WAIT(0); b[t] = s[63 - t];", "race*copies to*no barrier"),
        (
            "if (t < n) __syncthreads();\n b[t] = 1;",
            "divergent barrier at test.cu, line 2: thread 5*goes on to test.cu, line 3",
        ),
        (
            "if (t < 32) { a[t] = 0; __syncthreads(); }\n else { __syncthreads(); b[t] = 1; }",
            "divergent barrier*wait at",
        ),
        ("if (t < n) b[t] = __shfl_sync(~0u, t, 0); __syncthreads();", "divergent barrier*wait at"),
        ("b[t] = __shfl_sync(0xFFFF, t, 0);", "thread 16 of block 0 is not in the mask"),
        ('asm volatile("bar.sync %0;" :: "r"(t / 32));', "barriers of different numbers"),
        ("assert(t != n);", "failed assertion at test.cu, line 2: thread 5"),
        ("while (((volatile int*)a)[1]) {}", "endless loop"),
        ("b[t] = at(a, 64);", "at helper.cuh, line 7, called from test.cu, line 2"),
    ],
)
def test_faults_are_named_with_their_line(body, message, monkeypatch):
    monkeypatch.setattr(machine, "MOST_LOOPS", 200)
    prelude = '#line 7 "helper.cuh"\n__device__ int at(int* p, int i) { return p[i]; }\n#line 1 "test.cu"'
    with pytest.raises(KernelFault, match=".*".join(map(re.escape, message.split("*")))):
        launch(body, prelude)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"block": 2048}, "2,048 threads"), ({"shared": 100 << 10, "architecture": "sm_120"}, "shared memory")],
)
def test_a_launch_that_the_gpu_would_refuse(options, message):
    with pytest.raises(KernelFault, match=f"impossible launch.*{message}"):
        launch("b[t] = 1;", **options)


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        ("b[t] = 1;", {"grid": 2**31 - 1}, "137,438,953,408 threads.* limit is 67,108,864"),
        ("b[t] = 1;", {"grid": 128 * 100}, "test.cu, line .* after 500,000 threads' steps"),
        ("while (((volatile int*)a)[1]) {}", {}, "test.cu, line 2: .* after 300 steps"),
        ("int x[1 << 16]; x[a[t]] = 1; b[t] = x[n];", {"grid": 128}, "needs 2,147,483,648 bytes"),
    ],
)
def test_work_beyond_the_interpreters_limits_is_refused(body, options, message, monkeypatch):
    monkeypatch.setattr(machine, "MOST_STEPS", 300)
    monkeypatch.setattr(machine, "MOST_THREAD_STEPS", 500_000)
    with pytest.raises(InputError, match=message):
        launch(body, **options)


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("b[t] = clock();", "%clock64"),
        ("b[t] = size_t(malloc(n));", "call malloc"),
        ('asm volatile("barrier.cluster.arrive;");', "barrier.cluster.arrive"),
        (
            'asm("{.reg .b128 q; mov.b128 q, {%1, %1}; mov.b128 {%0, _}, q;}" : "=l"(*(long*)b) : "l"(a));',
            "mov.b128",
        ),
    ],
)
def test_a_missing_instruction_is_refused_by_name(body, name):
    with pytest.raises(InputError, match=f"test.cu, line 2: .* lacks `{re.escape(name)}`"):
        launch(body)


@pytest.mark.parametrize(
    ("body", "caveat"),
    [
        ("b[t] = __fdividef(t, n);", "div.approx.f32"),
        ("atomicAdd((float*)b, t);", "no fixed order"),
        (
            'asm("{.reg .f32 p; mul.f32 p, %1, %1; add.f32 %0, p, %1;}" : "=f"(*(float*)b) : "f"(1.f * n));',
            "fuse",
        ),
        ("if (t > 9) return; b[t] = __shfl_down_sync(~0u, t, 1);", "undefined"),
        ("b[t] = 1.5f * t / n + 1;", None),
    ],
)
def test_results_that_a_gpu_may_round_otherwise_are_noted(body, caveat):
    assert [caveat in each for each in launch(body)[1].caveats] == [True] * bool(caveat)


@pytest.mark.parametrize(("index", "sectors"), [("t", 8), ("0", 2), ("t % 32 + 1", 10), ("t * 8 % 64", 16)])
def test_sectors_are_counted_for_each_warp(index, sectors):
    traffic = launch(f"b[t] = a[{index}];")[1].traffic
    assert (traffic.bytes, traffic.sectors) == ({"a": 256, "b": 256}, {"a": sectors, "b": 8})


@pytest.mark.parametrize("words", [1, 2, 4])
@pytest.mark.parametrize("stride", [0, 1, 2, 3, 8])
def test_a_stride_conflicts_by_its_common_factor_with_the_banks(words, stride):
    body = f"__shared__ int{words} w[256]; w[t * {stride}] = {{}}; if (n == 99) *(int{words}*)b = w[a[0]];"
    traffic = launch(body, block=32)[1].traffic
    ways = np.gcd(stride, 32 // words) if stride else 1
    assert (traffic.shared_passes, traffic.bank_conflicts) == (words, words * (ways - 1))


def test_a_struct_is_passed_as_bytes_with_addresses_among_them():
    program = compiled(
        """struct Job { char step; int* out; short table[3]; };
        __global__ void k(const __grid_constant__ Job j) {
          j.out[threadIdx.x] = j.step * j.table[threadIdx.x]; }"""
    )
    device = Interpreter()
    out = device.empty((3,), np.int32, "out")
    job = Struct(24, [(0, np.int8(2)), (8, out), (16, np.array([5, -6, 7], np.int16).tobytes())])
    device.launch(Call(program, program.symbol, (1, 1, 1), (3, 1, 1), 0, [job]))
    assert device.to_host(out).tolist() == [10, -12, 14]


def test_lines_that_no_launch_reached_are_known():
    program = compiled(
        """__device__ void mark(int* a) {
          atomicAdd(a, 3); }
        __global__ void k(int* a, int n) {
          if (n > 1)
            a[n] = 1;
          if (n > 8)
            mark(a);
        }"""
    )
    device, left = Interpreter(), []
    for n in (0, 9, 0):
        arguments = [device.hold(np.zeros(10, np.int32), "a"), np.int32(n)]
        device.launch(Call(program, program.symbol, (1, 1, 1), (1, 1, 1), 0, arguments))
        left.append([line.number for line in device.coverage.unreached])
    assert {2, 5, 7} <= set(left[0]) and 4 not in left[0] and left[1:] == [[], []]
