study: detailmaster
seed: 0
detector: google/owlvit-base-patch32
judge: HuggingFaceTB/SmolVLM-256M-Instruct
rules: {boxes: detector}  # This judge cannot give a box. With one that can, use similarity.
validation: {scenes: 12}
construction: {max_tokens: 128}
