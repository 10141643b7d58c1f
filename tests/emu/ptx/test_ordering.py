"""What orders memory accesses: mbarriers, counted barriers, bulk copies, and signals between blocks."""

import re

import numpy as np
import pytest
from cuda_runs import run

from hwbed.emu.cuda.device import KernelFault

# One source, so that it compiles once. Each bit of `omit` leaves out something that is needed.
PIPELINES = r"""
#define PTX(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define AT(pointer) "r"(unsigned(__cvta_generic_to_shared(pointer)))
__device__ void await(long* barrier, int parity) {
  PTX("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}",
      AT(barrier), "r"(parity));
}
__global__ void k(const int* a, int* b, int kind, int omit) {
  __shared__ alignas(16) int ring[2][64];
  __shared__ long full[2], empty[2];
  const int t = threadIdx.x;
  a += 512 * blockIdx.x, b += 64 * blockIdx.x;
  if (t < 2) {
    PTX("mbarrier.init.shared.b64 [%0], %1;", AT(full + t), "r"(kind == 1 ? 32 : 1));
    PTX("mbarrier.init.shared.b64 [%0], 2;", AT(empty + t));
  }
  if (!(omit & 1)) __syncthreads();
  int sum = 0;
#pragma unroll 1
  for (int step = 0; step < 8; ++step) {
    const int s = step % 2, parity = step / 2 % 2;
    if (kind == 2) {
      if (t >= 64) {
        if (step && !(omit & 2)) PTX("bar.sync 2, 96;");
        ring[0][t - 64] = a[64 * step + t - 64], ring[0][t - 32] = a[64 * step + t - 32];
        PTX("bar.arrive 1, 96;");
      } else {
        PTX("bar.sync 1, 96;");
        sum += ring[0][63 - t];
        PTX("bar.arrive 2, 96;");
      }
    } else if (t < 64) {
      if (!(omit & 4)) await(full + s, parity);
      sum += ring[s][63 - t];
      if (!(omit & 8)) __syncwarp();
      if (t % 32 == 0) PTX("mbarrier.arrive.shared.b64 _, [%0];", AT(empty + s));
    } else if (kind == 1) {
      await(empty + s, parity ^ 1);
      PTX("cp.async.ca.shared.global [%0], [%1], 8;",
          AT(ring[s] + 2 * t - 128), "l"(a + 64 * step + 2 * t - 128));
      PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];", AT(full + s));
    } else {
      unsigned leads;
      asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(leads));
      if (!leads) continue;
      if (!(omit & 2)) await(empty + s, parity ^ 1);
      PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", AT(full + s), "r"(omit & 16 ? 272 : 256));
      PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];",
          AT(ring[s]), "l"(a + 64 * step), "r"(omit & 32 ? 248 : 256), AT(full + s));
    }
  }
  __syncthreads();
  if (t < 64) ring[0][t] = sum;
  PTX("fence.proxy.async;");
  __syncthreads();
  if (t) return;
  PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 256;", "l"(b), AT(ring));
  PTX("cp.async.bulk.commit_group;");
  if (!(omit & 64)) PTX("cp.async.bulk.wait_group.read 0;");
  ((volatile int*)ring)[5] = 0;
}"""
BULK, PLAIN, COUNTED = range(3)


def matching(message):
    return ".*".join(map(re.escape, message.split("*")))


def pipeline(kind, omit):
    a, b = np.arange(3 * 512, dtype=np.int32) ** 2, np.zeros((3, 64), np.int32)
    run(PIPELINES, a, b, np.int32(kind), np.int32(omit), grid=3, block=96)
    np.testing.assert_array_equal(b, a.reshape(3, 8, 64).sum(axis=1)[:, ::-1])


@pytest.mark.parametrize("kind", [BULK, PLAIN, COUNTED])
def test_a_producer_feeds_consumers_through_a_ring(kind):
    pipeline(kind, 0)


@pytest.mark.parametrize(
    ("kind", "omit", "message"),
    [
        (BULK, 1, "race*`full`|race*`empty`"),
        (BULK, 2, "race*`ring`"),
        (BULK, 4, "read of unwritten memory*`ring`|race*`ring`"),
        (PLAIN, 4, "read of unwritten memory*`ring`|race*`ring`"),
        (BULK, 8, "race*copies to*`ring`*reads"),
        (BULK, 16, "endless wait*lacks"),
        (BULK, 32, "copies 248 bytes, not a multiple of 16"),
        (BULK, 64, "race*thread 0 copies from*no cp.async wait"),
        (COUNTED, 2, "race*`ring`"),
    ],
)
def test_each_missing_step_of_a_pipeline_is_found(kind, omit, message):
    with pytest.raises(KernelFault, match="|".join(map(matching, message.split("|")))):
        pipeline(kind, omit)


SUM_IN_THE_LAST_BLOCK = """if (!t) b[1 + blockIdx.x] = 1; FENCE;
  if (!t && atomicAdd(a, 1) == gridDim.x - 1) {
    a[0] = 0; for (int i = 1; i <= gridDim.x; ++i) b[0] += b[i]; }"""
RIGHT = {
    "atomicAdd(b, 1);": lambda blocks: 512 * blocks,
    "b[0] = 7; b[1 + i] = b[0] + a[t];": lambda blocks: 7,
    "if (!t) b[0] = 7; __syncthreads(); b[1 + i] = ((volatile int*)a)[0] + b[0];": lambda blocks: 7,
    "b[i] = t; __syncthreads(); const int x = b[i ^ 511]; __syncthreads(); b[i] = x;": lambda blocks: 511,
    "((char*)b)[i] = t;": lambda blocks: 0x03020100,
    "if (!t && i > b[0]) atomicMax(b, i);": lambda blocks: 512 * (blocks - 1),
    SUM_IN_THE_LAST_BLOCK.replace("FENCE", "__threadfence()"): lambda blocks: blocks,
    """if (!t) while (((volatile int*)a)[0] != blockIdx.x) {}
    __syncthreads(); b[t] += 1; __syncthreads();
    if (!t) { __threadfence(); atomicAdd(a, 1); }""": lambda blocks: blocks,
}
WRONG = {
    "b[0] = i + 1;": "thread 1 of block 0 writes 4 bytes at offset 0 of `b`, which thread 0 writes",
    "if (!t && blockIdx.x % (gridDim.x - 1) == 0) b[0] += 1 + i;": "of block LAST",
    "b[i] = 1; __syncwarp(); a[i] = b[i ^ 32];": "reads*which thread 32 writes*no barrier or fence",
    "b[i] = 1; __syncthreads(); a[i] = b[i % 512];": "block 1 reads*thread 0 of block 0 writes",
    "b[i] = a[i + 1]; a[i] = 1;": "thread 1 of block 0 writes*`a`, which thread 0 reads",
    "if (!i) b[0] = 1; __syncthreads(); atomicAdd(b, 1);": "block 1 updates*thread 0 of block 0 writes",
    "atomicMax(b, i); __syncthreads(); a[i] = b[0];": "reads*updates",
    SUM_IN_THE_LAST_BLOCK.replace("FENCE", ""): "reads*`b`*writes",
}


def over_blocks(body, blocks):
    """17 blocks take two batches."""
    cases = "".join(f"if (n == {index}) {{ {each} }}\n" for index, each in enumerate([*RIGHT, *WRONG]))
    # An atomic later in the kernel would excuse a read, so that case has a kernel of its own.
    alone = body.startswith("atomicMax")
    head = "__global__ void k(int* a, int* b, int n) { const int t = threadIdx.x, i = 512 * blockIdx.x + t;\n"
    a, b = np.zeros((2, 512 * blocks + 1), np.int32)
    run(
        f"{head}{body if alone else cases}}}",
        a,
        b,
        np.int32([*RIGHT, *WRONG].index(body)),
        grid=blocks,
        block=512,
    )
    return b[0]


@pytest.mark.parametrize("blocks", [3, 17])
@pytest.mark.parametrize("body", RIGHT, ids=range(len(RIGHT)))
def test_ordered_or_harmless_sharing_of_global_memory_passes(body, blocks):
    assert over_blocks(body, blocks) == RIGHT[body](blocks)


@pytest.mark.parametrize("blocks", [3, 17])
@pytest.mark.parametrize("body", WRONG, ids=range(len(WRONG)))
def test_a_race_in_global_memory_is_found(body, blocks):
    message = f"global-memory race*{WRONG[body]}".replace("LAST", str(blocks - 1))
    with pytest.raises(KernelFault, match=matching(message)):
        over_blocks(body, blocks)


LAST_BLOCK = """__global__ void k(volatile float* a, unsigned* b, int fences) {
  a[blockIdx.x] = a[blockIdx.x] + 1;
  if (fences) __threadfence();
  if (atomicInc(b, 9) < gridDim.x - 1) return;
  for (int i = 1; i < gridDim.x; ++i) a[0] += a[i]; }"""
POLLED = """__global__ void k(volatile float* a) {
  float before = 0;
  if (blockIdx.x) do before = a[blockIdx.x - 1]; while (isnan(before));
  a[blockIdx.x] = before + 1; }"""


def test_volatile_partial_sums_need_a_fence_unless_they_are_polled():
    def total(fences):
        run(LAST_BLOCK, a := np.zeros(3, np.float32), np.zeros(1, np.uint32), fences, grid=3, block=1)
        return a[0]

    assert total(np.int32(1)) == 3
    with pytest.raises(KernelFault, match=matching("global-memory race*reads*`a`*writes")):
        total(np.int32(0))
    run(POLLED, a := np.full(3, np.nan, np.float32), grid=3, block=1)
    assert a.tolist() == [1, 2, 3]


def test_nvidias_own_barrier_and_wide_tiles_raise_no_alarm():
    source = """#include <cuda/barrier>
    #include <cooperative_groups.h>
    __global__ void k(int* a) {
      __shared__ alignas(16) int s[128];
      __shared__ cuda::barrier<cuda::thread_scope_block> barrier;
      const auto block = cooperative_groups::this_thread_block();
      if (!threadIdx.x) init(&barrier, 128);
      block.sync();
      cuda::memcpy_async(block, s, a, cuda::aligned_size_t<16>(512), barrier);
      barrier.arrive_and_wait();
      a[threadIdx.x] = cooperative_groups::tiled_partition<64>(block).shfl(s[127 - threadIdx.x], 40); }"""
    a = np.arange(128, dtype=np.int32)
    run(source, a, block=128)
    assert a.tolist() == [87] * 64 + [23] * 64
