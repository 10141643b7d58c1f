# What 4-bit formats cost a real model in quality, and what they save in serving.
# For your own: --set model=FOLDER_OR_ID --set text=FILE, and --set 'checkpoints=[FOLDER]' or --set method=gptq
study: mixfp4
seed: 0
serving:
  models: [qwen3-8b]   # a model of the size that people serve, beside the one evaluated
