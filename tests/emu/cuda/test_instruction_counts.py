"""How the benchmark reads cuobjdump's listing."""

import runpy

from checkout import ROOT

CODE = """S2R R0, SR_TID.X
@P0 EXIT
LDS.128 R4, [R0]
@P1 BRA 0x70
FMUL R4, R4, R5
FADD R4, R4, R6
BRA 0x80
MOV R4, RZ
@P0 BRA P3, 0xe0
MOV R2, 0xb0
CALL.REL.NOINC 0x110
MOV R4, R7
MOV R5, R8
MOV R6, R9
STG.E desc[UR4][R2.64], R4
@!P2 BRA 0x20
EXIT
FADD R7, R7, R7
@P0 BRA 0x110
RET.REL.NODEC R2 0x0
BRA 0x140
NOP"""


def test_a_loop_costs_its_longer_branch_and_not_the_one_with_a_call():
    benchmark = runpy.run_path(str(ROOT / "benchmarks/instructions.py"))
    lines = (
        f"  /*{16 * i:04x}*/   {text} ;  /* 0x0f */\n  /* 0x0e */" for i, text in enumerate(CODE.split("\n"))
    )
    ((before, body),) = benchmark["loops"](benchmark["parsed"]("\n".join(lines)))
    assert before == ["S2R", "EXIT"]
    assert body == ["LDS", "BRA", "FMUL", "FADD", "BRA", "BRA", "STG", "BRA"]
