from hwbed import emu


def pack(b_scales):
    return {"b_scales": emu.swizzle_scales(b_scales)}
