"""Properties of the PTX parser, on NVRTC's own output and on what becomes of it when damaged."""

import contextlib
import functools
import random
import re
import string

import numpy as np
import pytest
from cuda_runs import compiled, run
from hypothesis import example, given, settings, strategies as st

from hwbed import InputError
from hwbed.emu.ptx.syntax import Label, Module, Variable

SOURCE = """
__constant__ int table[] = {10, 11, -12};
__device__ __noinline__ int twice(int x) { return x > 99 ? 0 : 2 * x; }
__device__ int at(const int* p, int i) { return p[i - 1]; }
__global__ void __launch_bounds__(64) k(int* a, float2* b) {
  __shared__ int s[64];
  const int t = threadIdx.x;
  s[t] = twice(table[t % 3]) - 7;
  __syncthreads();
  #pragma unroll 1
  for (int i = 0; i < t; ++i) a[t] += __shfl_down_sync(~0u, at(s, i), 1);
  asm("{.reg .pred p; .reg .b32 r<2>; setp.eq.s32 p, %0, 0; @!p lop3.b32 %0, %0, r1, 1, (0xf0 & 0xcc) | 1;}"
      : "+r"(a[0]));
  b[t] = {t * 1.5f, -2.f};
}"""
TOKEN = re.compile(r'"[^"]*"|[\w$%.]+(?:::[\w.]+)*|\S')
GAPS = (" ", "\t", "\n", "\r\n", "  \n\t", "/**/", "/* ; } \n .entry x { */", '// ret; " {\n', "// /*\n")
STRAYS = (
    *'{}()[];:,@!|<>+-~=."_',
    *(".entry", ".func", ".reg", ".loc", ".param", ".shared", ".branchtargets", ".maxntid", "call", "/*"),
    *("0f3F8", "0d0", "09", "1.e", "1if", "1<<99999999999", "1<<-1", "r<99999999999>", "9" * 5000, "٣", "\0"),
)


@functools.cache
def tokens():
    return TOKEN.findall(re.sub("//.*", "", compiled(SOURCE).ptx))


def plain(part):
    """Labels and variables are equal only to themselves, so compare what they hold."""
    if isinstance(part, Label | Variable):
        return plain(list(vars(part).values()))
    return [type(part), *map(plain, part)] if isinstance(part, list | tuple) else part


def parsed(text):
    module = Module(text, None)
    kernels = [list(vars(module.kernel(name)).values()) for name in module.entries]
    return plain([kernels, list(module.variables.values())])


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_layout_and_comments_do_not_change_the_parse(seed):
    choose, words = random.Random(seed).choice, tokens()
    # Punctuation needs no gap beside it.
    gaps = [choose(GAPS + ("",) * 4 * (a in ",;{}()[]" or a in "@!|<>+-")) for a in words]
    expected = parsed(compiled(SOURCE).ptx)
    assert "twice" not in str(expected) and "test.cu, line 4, called from test.cu, line 11" in str(expected)
    assert parsed("".join(word + gap for word, gap in zip(words, gaps, strict=True))) == expected


def require_parse_or_refusal(text):
    with contextlib.suppress(InputError):
        module = Module(text, None)
        for name in module.entries:
            code = module.kernel(name).instructions
            targets = [x.index for each in code for x in each.operands if isinstance(x, Label)]
            assert code[-1].opcode == "exit" and all(0 <= index < len(code) for index in targets)


@settings(max_examples=300)
@given(st.integers(0, 2**32))
def test_damaged_ptx_is_parsed_or_refused(seed):
    rng, words = random.Random(seed), tokens()[:]
    for _ in range(rng.randint(1, 4)):
        start = rng.randrange(len(words))
        words[start : start + rng.choice((0, 1, 1, 2, 9))] = rng.choice(
            ([], [rng.choice(STRAYS)], [rng.choice(words)])
        )
    require_parse_or_refusal(" ".join(words))


@settings(max_examples=80)
@given(
    st.lists(
        st.sampled_from((*STRAYS, "add.s32", ".b32", "r", "1", " ", ";"))
        | st.text(f"{string.printable}é٣\u2028", max_size=3)
    )
)
@example(["mov.b32 r,", "(" * 1500, ")" * 1500, ";"])
@example(["mov.b32 r,", "-" * 1500, "1;"])
@example(["{" * 1500, "}" * 1500])
def test_any_text_is_parsed_or_refused(pieces):
    for text in ("".join(pieces), " ".join(pieces)):
        for frame in ("#", ".entry k(#) {}", ".entry k() # {}", ".entry k() {.reg .b32 r; #;}"):
            require_parse_or_refusal(frame.replace("#", text))


def test_inline_ptx_may_be_laid_out_in_any_way_that_the_assembler_takes():
    lines = r"""{ .reg .pred p ; .reg .b32 r < 2 > ; .local .align 0x4 .b32 own [ 0x10 ] ;
      .pragma \"nounroll\" ; mov.b32/**/r1 , - 3 ; st.local.b32 [ own + 60 ] , r1 ;
      again : ld.local.b32 r0 , [ own + 0x3c ] ; add.s32 %0 , %0 , r0 ; setp.lt.s32 p , %0 , 0 ;
      @ ! p bra again ; }"""
    a = np.arange(32, dtype=np.int32)
    run(f'__global__ void k(int* a) {{ asm("{" ".join(lines.split())}" : "+r"(a[threadIdx.x])); }}', a)
    np.testing.assert_array_equal(a, np.arange(32) % 3 - 3)


@pytest.mark.parametrize("symbol", ["ring", "_ZZ1kPiE4ring", "_ZN2my3v2E4ringE", "_ZZN2my1kEPiE4ring_0"])
def test_a_variable_has_its_name_in_the_source(symbol):
    assert Variable(symbol, "shared", "b8", 16).name == "ring"


def calls(depth, each):
    bodies = [f".func f{i}() {{ {f'call f{i + 1}, ();' * each} }}" for i in range(depth)]
    return "".join(bodies) + f".func f{depth}() {{ .reg .b32 r<999>; }} .entry k() {{ call f0, (); }}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (calls(40, 2), "over 500,000 statements and registers"),
        (calls(2000, 1), "calls nest over 100 deep"),
        (".entry k() { .reg .b32 r<99999999999>; }", "over 500,000 statements and registers"),
        ('.file 1 "a.cu" .entry k() { .loc 1 7 0 @!q ret; }', "a.cu, line 7: .* cannot read .*`@!q ret`"),
        (".entry k() { ret;", "ends inside a function"),
    ],
    ids=range(5),
)
def test_a_refusal_says_why(text, message):
    with pytest.raises(InputError, match=message):
        Module(text, None).kernel("k")
