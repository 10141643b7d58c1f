study: tft-dsg
seed: 0
repeats: 3
text_encoder: sentence-transformers/all-MiniLM-L6-v2
training: {steps: 500, batch_size: 32, learning_rate: 0.025}
