# aes with every drift and learner, on the paper's 1000-step multi-goal episodes and five MuJoCo tasks.
# That is 6,540 runs, most of a million steps. Take a slice, with `hwbed show aes-full > mine.yaml`.
study: aes
seed: 0
repeats: 5
drifts: [abrupt, linear, periodic, mixed, steady]
extra_arms: [automatic, default, paper]
evaluation: {checkpoints: 20, episodes: 10}
sweep:
  task:
    - {name: multi-goal, size: 2.5, episode_steps: 1000, steps: 100000}
    - {name: Hopper-v5, steps: 1000000}
    - {name: HalfCheetah-v5, steps: 1000000}
    - {name: Walker2d-v5, steps: 1000000}
    - {name: Ant-v5, steps: 1000000}
    - {name: Humanoid-v5, steps: 1000000}
  learner:
    - {name: sac, temperatures: [0.01, 0.05, 0.2, 1, 2.5], kappas: [0.01, 0.03, 0.1, 0.3, 1]}
    - {name: ppo, temperatures: [0, 0.001, 0.01, 0.03, 0.1], kappas: [0.0003, 0.001, 0.003, 0.01, 0.03]}
    - name: soft-q
      options: {learning_rate: 0.0003, tau: 0.005, batch_size: 256, policy_kwargs: {net_arch: [256, 256]}}
      temperatures: [0.01, 0.05, 0.2, 1, 2.5]
      kappas: [0.01, 0.03, 0.1, 0.3, 1]
