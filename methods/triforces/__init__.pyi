from .calculator import Calculator as Calculator
from .fitting import fit as fit
from .graph import Graph as Graph
from .model import Model as Model
from .options import (
    Architecture as Architecture,
    Labels as Labels,
    Pretraining as Pretraining,
    Training as Training,
)
from .physics import check_physics as check_physics
from .prediction import evaluate as evaluate
from .pretraining import pretrain as pretrain
from .retrieval import Index as Index, embed as embed
