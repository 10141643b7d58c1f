# Private answers from invented records: do facts get out, while planted identifiers stay in?
# For your own: --set documents=FILE_OR_FOLDER --set questions=FILE
study: pearl
seed: 0
repeats: 5
model: HuggingFaceTB/SmolLM2-135M-Instruct
epsilon: 8
shards: 64
max_tokens: 24
refill_tokens: 12
asked: 1
draws: 2
