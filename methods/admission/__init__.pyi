from .gate import Gate as Gate
from .oracle import Certificate as Certificate, Oracle as Oracle, fluid_oracle as fluid_oracle
