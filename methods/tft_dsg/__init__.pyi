from .generated import write_scenes as write_scenes
from .grounder import Grounder as Grounder, Grounding as Grounding
from .relations import RelationAttention as RelationAttention, SpectralGeometry as SpectralGeometry
from .scannet import read_references as read_references, read_scan as read_scan
from .scans import Reference as Reference, Scan as Scan, box_iou as box_iou
from .text import TextEncoder as TextEncoder
from .tuning import TextAwareTuning as TextAwareTuning
