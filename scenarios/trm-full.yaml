# trm with a pretrained policy, and the mismatch at the paper's 4,096 tokens. It is sized for one large GPU.
# For your own problems: --set training.problems=FILE --set training.task=null --set training.size=null
study: trm
seed: 0
repeats: 10
model: Qwen/Qwen3-0.6B-Base   # The paper trains Qwen3-8B-Base, on several GPUs.
dtype: bfloat16
bounds: {pairs: 10000, longest: 8}
mismatch:
  formats: [none, fp8, int8, mixfp4, nvfp4]
  responses: 64
  new_tokens: 4096
  ignore_eos: true
  batch: 8
training:
  policy: model
  task: sums
  size: 32
  warm_up: {noise: 0.02, learning_rate: 1e-5, batch: 16}
  rollouts: [mixfp4, {format: mixfp4, sync_every: 48}]
  arms:   # The headline is the first against the second. Their limit, clip and rate are not tuned for this model.
    - trm-ours
    - ppo
    - trm-max
    - trm-wide
    - unmasked
    - uncorrected
  steps: 144
  evaluations: 9
  detail_repeats: 3
  learning_rate: 1e-6
  sampling_batch: 256
  micro_batch: 8
