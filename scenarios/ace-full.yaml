# ace with a four-dimensional grid, 120 bits, 128 items, wider networks and longer runs.
study: ace
seed: 0
repeats: 10
grid: {side: 16, dimensions: 4, exact_states: 65536, evaluations: 512000, batch: 64, hidden: [256, 256], learning_rate: 0.001}
bits: {length: 120, modes: 60, radius: 12, sharpness: 2, evaluations: 512000, hidden: [256, 256], learning_rate: 0.001}
knapsack: {items: 128, capacity: 200, backward: learned, evaluations: 512000, hidden: [256, 256], learning_rate: 0.001}
