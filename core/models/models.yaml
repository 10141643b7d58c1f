# The shipped models: their dimensions, under the key names of config.json.
# Read from the copies of the publishers' configs in NVIDIA's aiconfigurator (commit 095f58a).
# qwen3-4b has the dimensions that the authors of the EB paper give with their step measurements.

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
