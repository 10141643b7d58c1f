from .calibrated.text import calibration_windows as calibration_windows
from .checkpoint.loading import Checkpoint as Checkpoint
from .checkpoint.packing import quantize_checkpoint as quantize_checkpoint
from .checkpoint.torch_loading import load_checkpoint as load_checkpoint
from .codec import dequantize as dequantize, quantize as quantize
from .formats.block_formats import FORMATS as FORMATS, Format as Format, get_format as get_format
from .formats.qsnr import qsnr as qsnr
from .formats.swizzle import swizzle_scales as swizzle_scales, unswizzle_scales as unswizzle_scales
from .gemm import matmul as matmul
from .models.torch_model import quantize_model as quantize_model
from .quantized import Quantized as Quantized
from .reference.tensor_core import hopper_dot as hopper_dot
