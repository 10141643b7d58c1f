# Tokens a second a GPU against tokens a second a user: which GPU gives most at the speed that you need?
study: frontier
seed: 0
model: gpt-oss-120b
workload:
  requests: 1000
  input_tokens: {uniform: [819, 1024]}
  output_tokens: {uniform: [819, 1024]}
gpus: [h100-sxm, h200-sxm, b200-sxm, mi300x]
search:
  pipeline_parallel_size: [1]
  data_parallel_size: [1]
tokens_per_s_per_user: [100, 50, 200]
