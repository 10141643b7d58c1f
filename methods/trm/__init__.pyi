from .bounds import Bounds as Bounds, error_bounds as error_bounds
from .logits import token_kl as token_kl, token_log_probs as token_log_probs
from .masking import SequenceMask as SequenceMask, sequence_mask as sequence_mask, trm_loss as trm_loss
from .mismatch import Mismatch as Mismatch, measure_mismatch as measure_mismatch
from .region import TrustRegion as TrustRegion
from .trl_trainer import TrmTrainer as TrmTrainer
