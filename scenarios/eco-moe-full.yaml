# eco-moe with every arm, and the population, episodes and PPO constants of the paper's predecessor.
# MuJoCo runs on the CPU, and takes most of the time: give it many cores with --jobs.
study: eco-moe
seed: 0
repeats: 5
flat: [mixture, single, one-expert, per-robot, no-routing, no-evolution, demo, demo-start, demo-expert, demo-unshaped]
rough: [mixture, single, one-expert, per-robot, no-routing, no-evolution, demo, demo-start, demo-expert, demo-unshaped]
task: {steps: 100}
search: {generations: 50, population: 64, elites: 8, rounds: 20, episodes: 2, trials: 8}
training: {width: 128, learning_rate: 0.00006, updates: 60, batch: 8, gae_lambda: 1}
fixed_bodies: {sets: 4, bodies: 64, rounds: 1000, updates: 60, batch: 8, mixture_rate: 0.00006, single_rate: 0.00006}
demo: {rounds: 300, episodes: 32}
