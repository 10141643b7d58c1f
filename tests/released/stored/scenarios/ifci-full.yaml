study: ifci
seed: 0
repeats: 1000
exhaustive:
  - {nodes: 3, targets: [[]]}
  - {nodes: 4, targets: [[]]}
  - {nodes: 3, targets: [[], [A, B]]}
  - {nodes: 4, targets: [[], [A], [B]]}
  - {nodes: 4, targets: [[], [A, B]]}
  - {nodes: 4, targets: [[], [A, B], [B, C]]}
  - {nodes: 4, targets: [[], [A, B, C]]}
  - {nodes: 4, targets: [[], [A, B], [C, D]]}
  - {nodes: 4, targets: [[A], [B], [C]]}   # none is observational
trials:
  nodes: 5
  directed: 0.5
  bidirected: [0.5, 0.8]
  environments: 3
  most_targets: 2
  samples: 50000
