# DetailMaster with models that run on a CPU: measures the evaluator on rendered scenes with planted errors,
# audits truncation, and builds one prompt. `hwbed show detailmaster` lists the settings. For your own data:
#   --set benchmark=DetailMaster_mini_benchmark.json --set images=my_pictures
#   --set construction.captions=captions.csv --set construction.max_tokens=1024
study: detailmaster
seed: 0
detector: google/owlvit-base-patch32
judge: HuggingFaceTB/SmolVLM-256M-Instruct
rules: {boxes: detector}  # This judge cannot give a box. With one that can, use similarity.
validation: {scenes: 12}
construction: {max_tokens: 128}
