def unpack(scales, m, k):
    """The scales come in tiles of 64 rows and 4 columns."""
    return {"scales": scales.reshape(m // 64, k // 64, 16, 4, 4).transpose(0, 3, 2, 1, 4)}
