# The shipped models: their dimensions, under the key names of config.json.
# Read from the copies of the publishers' configs in NVIDIA's aiconfigurator (commit 095f58a).
# qwen3-4b has the dimensions that the authors of the EB paper give with their step measurements.
# llama-4-scout's vision tower is not in that copy. We reconstructed it, and it fits the weights that vLLM logs.

qwen3-0.6b:
  model_type: qwen3
  num_hidden_layers: 28
  hidden_size: 1024
  intermediate_size: 3072
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: true
qwen3-4b:
  model_type: qwen3
  num_hidden_layers: 36
  hidden_size: 2560
  intermediate_size: 9728
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  tie_word_embeddings: true
qwen3-8b:
  model_type: qwen3
  num_hidden_layers: 36
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
qwen3-32b:
  model_type: qwen3
  num_hidden_layers: 64
  hidden_size: 5120
  intermediate_size: 25600
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
qwen3-30b-a3b:
  model_type: qwen3_moe
  num_hidden_layers: 48
  hidden_size: 2048
  intermediate_size: 6144
  num_attention_heads: 32
  num_key_value_heads: 4
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 768
llama-3.1-8b:
  model_type: llama
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
llama-3.1-70b:
  model_type: llama
  num_hidden_layers: 80
  hidden_size: 8192
  intermediate_size: 28672
  num_attention_heads: 64
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
mixtral-8x7b:
  model_type: mixtral
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 32000
  max_position_embeddings: 32768
  num_local_experts: 8
  num_experts_per_tok: 2
qwen3-235b-a22b:
  model_type: qwen3_moe
  num_hidden_layers: 94
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 64
  num_key_value_heads: 4
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  num_experts: 128
  num_experts_per_tok: 8
  moe_intermediate_size: 1536
qwen3.5-35b-a3b:
  model_type: qwen3_5_moe
  text_config:
    model_type: qwen3_5_moe_text
    num_hidden_layers: 40
    hidden_size: 2048
    full_attention_interval: 4
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    linear_num_key_heads: 16
    linear_num_value_heads: 32
    linear_key_head_dim: 128
    linear_value_head_dim: 128
    linear_conv_kernel_dim: 4
    mamba_ssm_dtype: float32
    vocab_size: 248320
    max_position_embeddings: 262144
    num_experts: 256
    num_experts_per_tok: 8
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    mtp_num_hidden_layers: 1
  vision_config: {depth: 27, hidden_size: 1152, intermediate_size: 4304, patch_size: 16}
gpt-oss-20b: &gpt-oss
  model_type: gpt_oss
  num_hidden_layers: 24
  hidden_size: 2880
  intermediate_size: 2880
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  sliding_window: 128
  vocab_size: 201088
  max_position_embeddings: 131072
  rope_scaling: {rope_type: yarn, factor: 32, original_max_position_embeddings: 4096}
  num_local_experts: 32
  num_experts_per_tok: 4
  quantization_config: {quant_method: mxfp4}
gpt-oss-120b:
  <<: *gpt-oss
  num_hidden_layers: 36
  num_local_experts: 128
deepseek-v3:
  model_type: deepseek_v3
  num_hidden_layers: 61
  hidden_size: 7168
  intermediate_size: 18432
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  vocab_size: 129280
  max_position_embeddings: 163840
  rope_scaling: {type: yarn, factor: 40, original_max_position_embeddings: 4096}
  first_k_dense_replace: 3
  n_routed_experts: 256
  n_shared_experts: 1
  num_experts_per_tok: 8
  moe_intermediate_size: 2048
  num_nextn_predict_layers: 1
  quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
gemma-3-27b:
  model_type: gemma3
  text_config:
    model_type: gemma3_text
    num_hidden_layers: 62
    hidden_size: 5376
    intermediate_size: 21504
    num_attention_heads: 32
    num_key_value_heads: 16
    head_dim: 128
    sliding_window: 1024
    rope_scaling: {rope_type: linear, factor: 8}
  vision_config: {num_hidden_layers: 27, hidden_size: 1152, intermediate_size: 4304, image_size: 896, patch_size: 14}
llama-4-scout:
  model_type: llama4
  text_config:
    model_type: llama4_text
    num_hidden_layers: 48
    hidden_size: 5120
    intermediate_size: 8192
    num_attention_heads: 40
    num_key_value_heads: 8
    head_dim: 128
    attention_chunk_size: 8192
    vocab_size: 202048
    max_position_embeddings: 10485760
    num_local_experts: 16
    num_experts_per_tok: 1
  vision_config: {num_hidden_layers: 34, hidden_size: 1408, intermediate_size: 5632, image_size: 336, patch_size: 14}
