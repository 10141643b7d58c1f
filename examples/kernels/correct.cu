// An NVFP4 quantizer with CUDA's own conversions, in torchao's order of operations. Two threads share a block.
#include <cstdint>
#include <cuda_bf16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

__global__ void quantize(const uint4* x, const float* tensor_scale, uint32_t* payload, __nv_fp8_e4m3* scales,
                         int halves) {
  const int half = blockIdx.x * blockDim.x + threadIdx.x;
  if (half >= halves) return;

  const uint4 loaded = x[half];
  const __nv_bfloat162* pairs = reinterpret_cast<const __nv_bfloat162*>(&loaded);
  __nv_bfloat162 largest = __habs2(pairs[0]);
  for (int i = 1; i < 4; ++i) largest = __hmax2(largest, __habs2(pairs[i]));
  largest = __hmax2(largest, __shfl_xor_sync(0xFFFFFFFF, largest, 1));
  const float peak = __bfloat162float(__hmax(largest.x, largest.y));

  const __nv_fp8_e4m3 scale(fmaxf(peak / 6 / *tensor_scale, 0x1p-6f));
  const float factor = 1 / *tensor_scale / float(scale);
  uint32_t packed = 0;
  for (int i = 0; i < 4; ++i) {
    const float2 pair = __bfloat1622float2(pairs[i]);
    packed |= __nv_cvt_float2_to_fp4x2({pair.x * factor, pair.y * factor}, __NV_E2M1, cudaRoundNearest) << 8 * i;
  }
  payload[half] = packed;
  if (half % 2 == 0) scales[half / 2] = scale;
}
