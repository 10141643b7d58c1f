# SP-UCB–OLP in its paper's trace experiment, with token lengths as the two resources.
# For a real trace: --set workload.trace=FILE --set workload.requests=5000
study: admission
seed: 0
repeats: 20
linear: {}
