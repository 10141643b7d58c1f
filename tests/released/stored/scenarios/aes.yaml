study: aes
seed: 0
repeats: 4
task: multi-goal
drifts: [abrupt, steady]
learner:
  name: soft-q
  copies: 16
  options: {learning_rate: 0.005, tau: 0.1, buffer_size: 2000, learning_starts: 320}
  temperatures: [1, 3, 10]
  kappas: [0.4, 1.2, 4]
