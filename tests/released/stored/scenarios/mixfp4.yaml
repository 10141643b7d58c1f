study: mixfp4
seed: 0
serving:
  models: [qwen3-8b]   # a model of the size that people serve, beside the one evaluated
