study: eco-moe
seed: 0
repeats: 5
flat: [mixture, single, one-expert, per-robot, no-routing, no-evolution, demo, demo-start, demo-expert, demo-unshaped]
rough: [mixture, single, one-expert, per-robot, no-routing, no-evolution, demo, demo-start, demo-expert, demo-unshaped]
task: {steps: 100}
search: {generations: 50, population: 64, elites: 8, rounds: 20, episodes: 2, trials: 8}
training: {width: 128, learning_rate: 0.00006, updates: 60, batch: 8, gae_lambda: 1}
demo: {rounds: 300, episodes: 32}
