from .checks import check_environment as check_environment
from .environment import Environment as Environment
from .environments import BitSequences as BitSequences, Hypergrid as Hypergrid, Knapsack as Knapsack
from .exact import Exact as Exact
from .sampler import Sampler as Sampler
from .training import Run as Run, TrainingStopped as TrainingStopped, train as train
