# vLLM's releases, oldest first. Each gives only the rules that changed; stack.py says what they mean.
# Rules are read from each release's wheel on PyPI, and months from its timestamps.
# Keep each entry valid JSON, and each comment on a line of its own: that is ten times as quick to read.

# 0.8 gives the larger budget only to GPUs named H100 or H200.
- {"version": "0.8", "month": "2025-03",
   "batch_tiers": [[0, 1024, 2048], [70, 1024, 8192]], "small_batch_capabilities": [8.0, 9.4, 9.5, 10.0, 12.0],
   "limits_span_ranks": false, "block_size": 16, "stream_interval": 1, "pipeline_least_tokens": 0,
   "enable_prefix_caching": true, "hybrid_prefix_caching": false, "enable_chunked_prefill": true,
   "async_scheduling": false, "prefill_first": false, "scheduler_reserve_full_isl": false,
   "reserved_output_tokens": 0, "reserve_start": 1.0, "reserve_floor": 1.0, "reserve_steps": 1,
   "gpu_memory_utilization": 0.9, "sizing": "estimated", "sampler_sorts": true, "counts_link_buffers": true,
   "counts_context": true, "triton_keeps_scales": true,
   "refuses_long_max_model_len": true, "yarn_extends": true, "logs_kv_by_length": false,
   "windows_save_memory": false, "chunks_save_memory": false, "pads_kv_groups": false,
   "graph_tiers": [[0, 512, 512]], "graph_tokens_per_slot": 512, "prefill_graphs": "as-decodes", "pads_graphs": true,
   "flash_2_architectures": ["ampere", "ampere-rtx", "ada", "blackwell", "blackwell-rtx"],
   "flash_3_architectures": ["hopper"], "all_to_all_architectures": []}
- {"version": "0.8.5", "month": "2025-04",
   "batch_tiers": [[0, 256, 2048], [70, 1024, 8192]], "small_batch_capabilities": []}
- {"version": "0.9", "month": "2025-05", "small_batch_capabilities": [8.0]}
- {"version": "0.9.1", "month": "2025-06", "windows_save_memory": true, "pads_kv_groups": true, "counts_context": false,
   "flash_2_architectures": ["ampere", "ampere-rtx", "ada", "blackwell-rtx"]}
- {"version": "0.10", "month": "2025-07", "graph_tokens_per_slot": 2, "chunks_save_memory": true}
- {"version": "0.10.1", "month": "2025-08", "chunks_save_memory": false}
- {"version": "0.10.2", "month": "2025-09"}
- {"version": "0.11", "month": "2025-10", "counts_link_buffers": false, "parses_templates": true}
- {"version": "0.11.1", "month": "2025-11", "parses_templates": false}
- {"version": "0.12", "month": "2025-12", "kv_group_slack": 1.25}
- {"version": "0.13", "month": "2025-12"}
- {"version": "0.14", "month": "2026-01", "async_scheduling": true, "chunks_save_memory": true}
- {"version": "0.15", "month": "2026-01"}
- {"version": "0.16", "month": "2026-02"}
# Triton's wider tile is in 0.17, 0.19 and 0.20, and not in 0.14 or 0.22. Those between were not read for it.
- {"version": "0.17", "month": "2026-03", "sampler_sorts": false, "triton_input_tile": 128}
- {"version": "0.18", "month": "2026-03", "kv_group_slack": 1.5}
- {"version": "0.19", "month": "2026-04", "scheduler_reserve_full_isl": true}
# vLLM's log says that graphs count from 0.21, but the switch is on in 0.20.0.
- {"version": "0.20", "month": "2026-04", "gpu_memory_utilization": 0.92, "sizing": "estimated-with-graphs"}
- {"version": "0.21", "month": "2026-05", "logs_kv_by_length": true}
- {"version": "0.22", "month": "2026-05", "triton_input_tile": 64}
- {"version": "0.23", "month": "2026-06"}
- {"version": "0.24", "month": "2026-06",
   "fp8_kv_by_default": [["deepseek_v32", "blackwell-rtx"], ["glm_moe_dsa", "blackwell-rtx"]]}
- {"version": "0.25", "month": "2026-07", "triton_keeps_scales": false}
- {"version": "0.26", "month": "2026-07", "counts_batches_in_flight": true}
- {"version": "0.27", "month": "2026-08"}
- {"version": "0.28", "month": "2026-08", "hybrid_prefix_caching": true, "blackwell_graph_tokens": 1024,
   "batch_tiers": [[0, 256, 2048], [70, 1024, 8192], [160, 1024, 16384]]}
- {"version": "0.29", "month": "2026-09", "refines_expert_blocks": true, "checkpoints_windows": true}
- {"version": "0.30", "month": "2026-09", "yarn_extends": false}
- {"version": "0.31", "month": "2026-10"}
- {"version": "0.32", "month": "2026-10",
   "fp8_kv_by_default": [["deepseek_v32", "blackwell-rtx"], ["glm_moe_dsa", "blackwell-rtx"], ["glm_moe_dsa", "blackwell"]]}
- {"version": "0.33", "month": "2026-11", "small_batch_capabilities": [8.0, 12.1]}
- {"version": "0.34", "month": "2026-11", "block_size": 64, "gpu_memory_utilization": 1.0, "sizing": "measured"}
- {"version": "0.35", "month": "2026-12", "pipeline_least_tokens": 4096, "all_to_all_architectures": ["blackwell"],
   "blackwell_graph_tokens": 8192, "blackwell_graphs_all_steps": true}
- {"version": "0.36", "month": "2026-12"}
