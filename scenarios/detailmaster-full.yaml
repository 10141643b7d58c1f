# DetailMaster with the paper's judge, on a GPU: Stable Diffusion 1.5, and FLUX with its T5 encoder limited to
# 77 and to 512 tokens. FLUX is gated, so log in to Hugging Face first. Give it the official file:
#   hwbed run detailmaster-full --set benchmark=DetailMaster_mini_benchmark.json --set rules.mini=true
# The headline compares the last two folders. Without the file, the prompts are those of rendered scenes.
# Copy this file to choose where the pictures go.
study: detailmaster
seed: 0
parts: [audit, evaluation, validation, construction]
judge: Qwen/Qwen2.5-VL-7B-Instruct
matcher: Salesforce/blip-itm-large-coco
images:
  - folder: ~/detailmaster-pictures/sd-1.5
    pipeline: stable-diffusion-v1-5/stable-diffusion-v1-5
  - folder: ~/detailmaster-pictures/flux-77
    pipeline: black-forest-labs/FLUX.1-dev
    options: {max_sequence_length: 77}
  - folder: ~/detailmaster-pictures/flux-512
    pipeline: black-forest-labs/FLUX.1-dev
    options: {max_sequence_length: 512}
length_bins: 5
validation: {scenes: 400, compared_scenes: 400}
construction: {scenes: 40}
