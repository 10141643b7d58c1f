# SGLang's releases, oldest first, in the form of vllm.yaml.
# Rules are read from the wheels on PyPI, and months from their timestamps. PyPI has no 0.5.0 or 1.0.0:
# those rows are from 0.5.1 and 1.0.1.

# The static fractions of 0.4.6 and 0.4.7 differ by a few points above 80 GiB, which is left out.
- {"version": "0.4", "month": "2024-12",
   "batch_tiers": [[0, null, 2048], [24.4, null, 8192]], "small_batch_capabilities": [],
   "limits_span_ranks": true, "block_size": 1, "stream_interval": 1, "pipeline_least_tokens": 0,
   "enable_prefix_caching": true, "hybrid_prefix_caching": false, "enable_chunked_prefill": true,
   "async_scheduling": true, "prefill_first": true, "scheduler_reserve_full_isl": true,
   "reserved_output_tokens": 4096, "reserve_start": 0.7, "reserve_floor": 0.098, "reserve_steps": 600,
   "gpu_memory_utilization": null, "sizing": "static-fraction", "fraction_rule": "by-gpus",
   "sampler_sorts": false, "counts_link_buffers": false,
   "refuses_long_max_model_len": false, "yarn_extends": false, "logs_kv_by_length": false,
   "windows_save_memory": false, "chunks_save_memory": false, "pads_kv_groups": false,
   "graph_tiers": [[0, 8, 8], [24.4, 160, 160]], "graph_tokens_per_slot": 1, "prefill_graphs": "none",
   "pads_graphs": true, "flash_2_architectures": [], "flash_3_architectures": [], "all_to_all_architectures": []}
- {"version": "0.4.3", "month": "2025-02", "graph_tiers": [[0, 8, 80], [24.4, 160, 160]]}
- {"version": "0.4.4", "month": "2025-03", "speculative_seqs": 32}
- {"version": "0.4.5", "month": "2025-04", "speculative_seqs": 48}
- {"version": "0.4.6", "month": "2025-04", "flash_3_architectures": ["hopper"]}
- {"version": "0.4.7", "month": "2025-06", "batch_tiers": [[0, null, 2048], [24.4, null, 8192], [175.8, null, 16384]],
   "graph_tiers": [[0, 8, 80], [24.4, 160, 160], [96, 256, 256], [175.8, 512, 512]]}
- {"version": "0.4.8", "month": "2025-06", "fraction_rule": "by-memory",
   "batch_tiers": [[0, null, 2048], [35, null, 8192], [160, null, 16384]],
   "graph_tiers": [[0, 8, 80], [35, 160, 160], [96, 256, 256], [175.8, 512, 512]]}
- {"version": "0.4.9", "month": "2025-07"}
- {"version": "0.5", "month": "2025-08",
   "graph_tiers": [[0, 8, 80], [35, 160, 160], [90, 256, 256], [156.25, 512, 512]]}
- {"version": "0.5.2", "month": "2025-09"}
- {"version": "0.5.3", "month": "2025-10", "fraction_rule": "by-chunk",
   "batch_tiers": [[0, null, 2048], [35, null, 4096], [60, null, 8192], [160, null, 16384]],
   "graph_tiers": [[0, 8, 8], [20, 16, 80], [35, 32, 160], [60, 256, 512], [160, 512, 512]]}
- {"version": "0.5.4", "month": "2025-10", "hybrid_prefix_caching": true}
- {"version": "0.5.5", "month": "2025-11", "amd_fraction_scale": 0.85,
   "fp8_kv_by_default": [["deepseek_v32", "blackwell"], ["deepseek_v32", "blackwell-rtx"],
                         ["glm_moe_dsa", "blackwell"], ["glm_moe_dsa", "blackwell-rtx"]],
   "graph_tiers": [[0, 8, 8], [20, 24, 80], [35, 32, 160], [60, 256, 512], [160, 512, 512]]}
- {"version": "0.5.6", "month": "2025-12"}
- {"version": "0.5.7", "month": "2026-01"}
- {"version": "0.5.8", "month": "2026-01"}
- {"version": "0.5.9", "month": "2026-02"}
- {"version": "0.5.10", "month": "2026-04", "prefill_graphs": "whole-chunk", "latent_graph_tokens": 2048}
- {"version": "0.5.11", "month": "2026-05"}
- {"version": "0.5.13", "month": "2026-06"}
- {"version": "0.5.15", "month": "2026-07"}
- {"version": "0.5.17", "month": "2026-08"}
- {"version": "0.5.19", "month": "2026-09"}
- {"version": "0.5.20", "month": "2026-09",
   "graph_tiers": [[0, 8, 8], [20, 48, 160], [35, 32, 160], [60, 256, 512], [160, 512, 512]]}
- {"version": "0.5.21", "month": "2026-10"}
- {"version": "0.5.23", "month": "2026-10", "latent_graph_tokens": 8192}
# This release refines the experts' blocks. Earlier ones were not read for it.
- {"version": "1.0", "month": "2026-12", "graphs_cover_given_seqs": true, "refines_expert_blocks": true,
   "batch_tiers": [[0, null, 2048], [20, null, 4096], [60, null, 8192], [160, null, 16384]],
   "graph_tiers": [[0, 8, 8], [20, 128, 160], [60, 256, 512], [160, 512, 512]]}
