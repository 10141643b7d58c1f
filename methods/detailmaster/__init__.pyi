from .boxes import region_of as region_of
from .construction import Construction as Construction, construct as construct
from .detectors import BlipMatcher as BlipMatcher, OwlDetector as OwlDetector
from .evaluation import Evaluation as Evaluation
from .generation import generate as generate
from .judges import VisionJudge as VisionJudge
from .protocols import Detector as Detector, Judge as Judge, Matcher as Matcher
from .records import Record as Record, read_records as read_records, write_records as write_records
from .rules import Rules as Rules
from .scoring import evaluate as evaluate
from .truncation import audit as audit
from .validation import Validation as Validation, validate as validate
