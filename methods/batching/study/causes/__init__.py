"""The `crossover-causes` study: is the crossover due to bandwidth, or to the attention kernel?"""
