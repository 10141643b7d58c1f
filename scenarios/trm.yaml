# Trust Region Masking: its bounds, the real mismatch of quantized rollouts, and a small policy trained on
# rollouts that are quantized and stale. For your own: --set model=FOLDER_OR_ID --set mismatch.prompts=FILE
study: trm
seed: 0
repeats: 10
model: HuggingFaceTB/SmolLM2-135M-Instruct
mismatch:
  formats: [int8, mixfp4]   # also nvfp4, fp8 and the emulator's other formats
  responses: 8
  new_tokens: 64
training:
  policy: small   # It learns to sort five digits, first from garbled answers and then from rewards.
  steps: 144
  prompts: 8
  evaluations: 9
  evaluation_responses: 256
  rollouts: [{format: mixfp4, sync_every: 8}, {format: mixfp4, sync_every: 48}]
  arms:   # The first two have the best limit, clip and rate of a pilot on other seeds.
    - {name: trm-tuned, loss: trm, max_kl: 1, rate_factor: 0.5}
    - {name: ppo-tuned, loss: ppo, clip: 0.9, rate_factor: 0.5}
    - ppo
    - uncorrected   # also unmasked, trm-wide, and the paper's trm-max, trm-mean and trm-combined
  detail_repeats: 4   # The other six train only the headline's arms and the control.
