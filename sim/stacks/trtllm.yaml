# TensorRT-LLM's releases with its PyTorch back end, oldest first, in the form of vllm.yaml.
# PyPI has no wheel of it, so nothing here is checked against its source. The budget and the memory fraction
# agree with NVIDIA aiconfigurator's back end. Admission and chunking follow TensorRT-LLM's documentation.
# The other rules and the months are recalled, not checked. The months of 1.3 and 1.4 are estimates.

- {"version": "0.20", "month": "2025-06",
   "batch_tiers": [[0, 2048, 8192]], "small_batch_capabilities": [],
   "limits_span_ranks": false, "block_size": 32, "stream_interval": 1, "pipeline_least_tokens": 0,
   "enable_prefix_caching": true, "hybrid_prefix_caching": false, "enable_chunked_prefill": false,
   "async_scheduling": false, "prefill_first": false, "scheduler_reserve_full_isl": true,
   "reserved_output_tokens": 1000000000, "reserve_start": 1.0, "reserve_floor": 1.0, "reserve_steps": 1,
   "gpu_memory_utilization": 0.9, "sizing": "free-fraction", "sampler_sorts": false, "counts_link_buffers": true,
   "refuses_long_max_model_len": false, "yarn_extends": false, "logs_kv_by_length": false,
   "windows_save_memory": false, "chunks_save_memory": false, "pads_kv_groups": false,
   "graph_tiers": [[0, 0, 0]], "graph_tokens_per_slot": 1, "prefill_graphs": "none", "pads_graphs": false,
   "flash_2_architectures": [], "flash_3_architectures": [], "all_to_all_architectures": ["blackwell"]}
- {"version": "0.21", "month": "2025-08", "async_scheduling": true}
- {"version": "1.0", "month": "2025-09", "graph_tiers": [[0, 128, 128]]}
- {"version": "1.1", "month": "2025-12"}
- {"version": "1.2", "month": "2026-03"}
- {"version": "1.3", "month": "2026-05"}
- {"version": "1.4", "month": "2026-11"}
