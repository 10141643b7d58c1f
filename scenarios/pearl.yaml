# Private answers from invented records: do PEARL's refills get more facts out of the same budget?
# For your own: --set documents=FILE_OR_FOLDER --set questions=FILE
# To see whether planted identifiers stay in: --set 'parts=[leaks]' --set asked=1
study: pearl
seed: 0
repeats: 4   # of six questions each
parts: [refills]
model: HuggingFaceTB/SmolLM2-135M-Instruct
epsilon: 8
shards: 64
max_tokens: 24
refill_tokens: 12
draws: 2
