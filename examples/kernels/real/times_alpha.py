def unpack(out, alpha):
    """The kernel leaves the tensor scales to its caller."""
    return {"out": out * alpha}
