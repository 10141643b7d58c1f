# Faults to plant in the fetched kernels. Each replaces `old` on one line of a copy of the source, or of
# a `file` beside it. `with` has keys for the description, which keep the cases small.
flashinfer-attention-quantize:
  with: {most: {m: 128, k: 64}}
  faults:
    the maximum skips a pair: {line: 158, old: "= 1", new: "= 2"}
    elements use the unrounded scale: {line: 171, old: "SFValue =", new: "(void)"}
    two rows' scales share a place: {line: 214, old: "/ 16", new: "/ 32"}
flashinfer-gemm:
  with: {most: {m: 16, n: 32, k: 256}}
  faults:
    the lower rows take the upper rows' scales: {line: 20, old: "*8", new: "*0"}
    the sum ends at 128: {line: 13, old: "<k", new: "<min(k,128)"}
    a result goes to the wrong place: {line: 29, old: d1, new: d2}
flashinfer-kv-dequantize:
  with: {most: {m: 4}}
  faults:
    one code has a wrong value: {line: 35, old: "-4.0f", new: "-5.0f"}
    a barrier is missing: {line: 78, old: "__syncthreads()", new: ""}
    deep rows lose scales: {line: 75, old: "+=", new: "+= 2 *"}
flashinfer-kv-quantize:
  with: {most: {m: 8, k: 2048}}
  faults:
    two nibbles are swapped: {line: 71, old: "%8, %7", new: "%7, %8"}
    the maximum comes from the next block: {line: 101, old: ", 1)", new: ", 2)"}
    the loop skips every other pass: {line: 198, old: "+=", new: "+= 2 *"}
flashinfer-quantize:
  with: {most: {m: 64, k: 256}}
  faults:
    the padding is not zero: {line: 370, old: "0x00", new: "0x01"}
    the swizzle is wrong from row 32 on: {file: quantization_utils.cuh, line: 954, old: "/ 32", new: "/ 64"}
    the scale is 0.02% too small: {file: quantization_utils.cuh, line: 508, old: 6.0f, new: 6.001f}
sglang-expert-gemm:
  with: {multiples: {n: 256, k: 768}, most: {m: 2, n: 256, k: 768}}
  faults:
    a tile is read before its copy ends: {line: 222, old: "group 1", new: "group 2"}
    the ring refills with the wrong tile: {line: 236, old: "+ 2", new: "+ 1"}
    the second tile of scales is the first: {line: 77, old: "/ 128", new: "/ 256"}
sglang-ggml-matvec:
  with: {most: {m: 2, n: 16, k: 2048}}
  faults:
    one code has a wrong value: {line: 29, old: "-3.0f", new: "-2.5f"}
    the loop skips every other pass: {line: 87, old: "32", new: "64"}
    half of the lanes are not summed: {line: 119, old: "16", new: "8"}
vllm-dequantize:
  with: {multiples: {k: 1040}, most: {m: 2, k: 1040}}
  faults:
    one code has a wrong value: {line: 49, old: "0.5", new: "0.75"}
    the second tile starts a block late: {line: 325, old: TILE_BLOCKS, new: "(TILE_BLOCKS + 1)"}
    the mask lets one block too many through: {line: 329, old: "<", new: "<="}
sglang-dequantize:
  with: {most: {m: 8, k: 128}}
  faults:
    the exponent's bias is wrong: {line: 26, old: "126", new: "127"}
    the upper nibble is read a bit too low: {line: 69, old: ">> 4", new: ">> 3"}
    one block too many is read: {line: 53, old: ">=", new: ">"}
triton-downcast:
  with: {multiples: {k: 64}, most: {m: 7, k: 64}}
  faults:
    the scale rounds to nearest: {line: 42, old: "0x007FFFFF", new: "0x003FFFFF"}
    elements are truncated: {line: 83, old: "+ 1", new: "+ 0"}
    one row too many is read: {line: 135, old: "<", new: "<="}
