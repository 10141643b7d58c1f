# Causal discovery from soft interventions: an example graph, every ADMG of three and four nodes, and the
# paper's five-node trials. Give a table or a graph of your own, and the run is about that alone:
#   data: cells.csv
#   environment: condition
#   targets: {control: [], drug: [raf, mek]}
# or
#   graph: {directed: [[A, C]], bidirected: [[A, C]], targets: [[], [A, B]]}
study: ifci
seed: 0
repeats: 150   # trials at each bidirected density
