study: mmfld
seed: 0
repeats: 5
simplex: {particles: 50000, baseline_particles: 50000, step_size: 0.003, steps: 5000}
rate: {particles: 200000, step_size: 0.003, steps: 2000}
scaling:
  particles: [16, 64, 256, 1024, 4096, 16384, 65536]
  step_sizes: [0.01, 0.03, 0.1, 0.3, 0.9]
  time: 100
comparison:
  barriers: [0, 0.0001, 0.05]
  order: 10
  particles: 50000
  matrices: 2000
  steps: 3000
  step_sizes: [0.00001, 0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1]
network: {rows: 4000, neurons: 512, steps: 2000}
