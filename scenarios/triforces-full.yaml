# triforces with the paper's streams, losses and width, up to its smallest training set. It is sized for one
# GPU. Its alloys have made-up labels, not DFT: set data.train and data.test to a sample of OMat24 or your own.
study: triforces
seed: 0
repeats: 6
network: angular
local: false
arms: [matched, both, pretrained]
sizes: [200, 2000, 20000]
architecture:
  width: 512
  cutoff: 6
  blocks: 4
  heads: 8
  counts: gcd
  channels: 8
  degree: 4
  scales: [0.5, 0.75, 1]
  messages: 2
training: {steps: 10000, batch: 32, learning_rate: 0.0003, loss: huber}
pretraining: {steps: 20000, batch: 64, learning_rate: 0.0003, noise: 0.05, directions: 1024}
generated: {train: 25000, test: 2000, transfer: 200}
