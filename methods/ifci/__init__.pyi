from .discovery import discover as discover, discover_from_graph as discover_from_graph
from .graphs import Admg as Admg
from .result import Discovery as Discovery
