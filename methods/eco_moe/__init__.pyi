from .champion import Champion as Champion, Walk as Walk
from .demo import Demo as Demo, pretrain as pretrain
from .evolution import Evolution as Evolution, evolve as evolve
from .plan import Search as Search, Task as Task, Training as Training
from .walkers import walker as walker
