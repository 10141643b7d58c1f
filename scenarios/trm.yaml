# Trust Region Masking: its bounds, the real mismatch of quantized rollouts, and a small policy trained
# under quantized or stale ones. For your own: --set model=FOLDER_OR_ID --set mismatch.prompts=FILE
study: trm
seed: 0
repeats: 3
model: HuggingFaceTB/SmolLM2-135M-Instruct
mismatch:
  formats: [int8, mixfp4]   # also nvfp4, fp8 and the emulator's other formats
  responses: 8
  new_tokens: 64
training:
  policy: small   # It learns to sort five digits, first from garbled answers and then from rewards.
  steps: 16
  rollouts: [mixfp4, {sync_every: 8}]
  arms: [uncorrected, unmasked, ppo, trm-max, trm-mean, trm-combined, trm-ours, trm-wide]
