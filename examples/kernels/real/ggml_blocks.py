import numpy as np


def pack(b_payload, b_scales):
    """A block is its scale and 16 bytes. Byte j holds elements j and j + 16."""
    codes = np.dstack([b_payload & 15, b_payload >> 4]).reshape(-1, 2, 16)
    return {"b_payload": np.column_stack([b_scales.ravel(), codes[:, 0] | codes[:, 1] << 4])}
