# Adaptive entropy scheduling against fixed and automatic temperatures: deep soft Q-learning on the multi-goal
# task, under abrupt drift and with none. `hwbed show aes` lists the settings. For another environment:
#   --set learner=ppo --set "task={name: CartPole-v1, parameter: force_mag, steps: 50000}"
#   --set learner=sac --set "task={name: mine.py:MyEnv, hook: mine.py:drift}"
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
