from .accounting import BudgetError as BudgetError, Ledger as Ledger
from .calibration import Calibration as Calibration, calibrate as calibrate
from .mechanism import Answer as Answer, Sentence as Sentence, Thresholds as Thresholds
from .rag import PrivateRag as PrivateRag
from .templates import Example as Example
