study: tft-dsg
seed: 0
repeats: 3
text_encoder: FacebookAI/roberta-base
generated: {train: 562, test: 141, points: 50000, sentences: 65}
network: {width: 288, heads: 8, layers: 6, points: 512, text_components: 288}
training: {steps: 76000, batch_size: 48, learning_rate: 0.001, pretraining_steps: 5000}
