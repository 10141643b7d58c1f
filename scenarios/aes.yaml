# Adaptive entropy scheduling against a tuned fixed temperature: deep soft Q-learning on the multi-goal task,
# whose goals jump by 5. `hwbed show aes` lists the settings. On another environment, try few `repeats` first:
#   --set learner=ppo --set "task={name: CartPole-v1, parameter: force_mag, steps: 50000}"
#   --set learner=sac --set "task={name: mine.py:MyEnv, hook: mine.py:drift}"
study: aes
seed: 0
repeats: 18
task: {name: multi-goal, size: 2.5, other_sizes: [0, 0.5, 1.5], steps: 16000, episode_steps: 20}
drifts: [abrupt]
evaluation: {episodes: 4}
extra_arms: [automatic, default, explores]
learner:
  name: soft-q
  copies: 16
  options:
    learning_rate: 0.005
    tau: 0.1
    gamma: 0.9
    batch_size: 64
    buffer_size: 640
    learning_starts: 320
    policy_kwargs: {net_arch: [32, 32]}
  temperatures: [3, 10, 14, 16, 18]
  kappas: [0.8, 3, 3.7, 4.3, 5]
  maximum: 100
  told_factor: 2
  told_share: 0.125
