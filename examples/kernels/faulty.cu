// An NVFP4 quantizer with one fault, which Gaussian float32 data never shows. `hwbed validate` finds and names it.
#include <cstdint>
#include <cuda_fp8.h>

__device__ uint32_t encode(float magnitude) {
  const float midpoints[] = {0.25f, 0.75f, 1.25f, 1.75f, 2.5f, 3.5f, 5};
  uint32_t code = 0;
  for (const float midpoint : midpoints) code += magnitude >= midpoint;
  return code;
}

__global__ void quantize(const float* x, float tensor_scale, uint64_t* payload, __nv_fp8_e4m3* scales, int blocks) {
  const int block = blockIdx.x * blockDim.x + threadIdx.x;
  if (block >= blocks) return;
  x += 16 * block;

  float peak = 0;
  for (int i = 0; i < 16; ++i) peak = fmaxf(peak, fabsf(x[i]) / tensor_scale);
  const __nv_fp8_e4m3 scale(peak / 6);
  uint64_t packed = 0;
  for (int i = 0; i < 16; ++i) {
    const uint64_t nibble = encode(fabsf(x[i]) / tensor_scale / float(scale)) | signbit(x[i]) << 3;
    packed |= nibble << 4 * i;
  }
  payload[block] = float(scale) == 0 ? 0 : packed;
  scales[block] = scale;
}
