"""Where the fields of a kernel's struct parameter lie. The compiler says, through a kernel that we add."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hwbed.core.errors import InputError
from hwbed.emu.cuda.compiler import Program
from hwbed.emu.cuda.device import Call

_MOST_FIELDS = 200
_KINDS = {1: "u", 2: "f", 3: "bf", 4: "pointer"}
_PROBE = """
struct __half;
struct __nv_bfloat16;
namespace hwbed_probe {
template <class T> struct Kind { static constexpr int value = __is_enum(T); };
template <class T> struct Kind<T*> { static constexpr int value = 4; };
template <class T> struct Kind<const T> : Kind<T> {};
template <class T> struct Kind<T* __restrict__> : Kind<T*> {};
#define HWBED_KIND(T, n) template <> struct Kind<T> { static constexpr int value = n; };
#define HWBED_WHOLE(T) HWBED_KIND(signed T, 1) HWBED_KIND(unsigned T, 1)
HWBED_WHOLE(char) HWBED_WHOLE(short) HWBED_WHOLE(int) HWBED_WHOLE(long) HWBED_WHOLE(long long)
HWBED_KIND(char, 1) HWBED_KIND(bool, 1) HWBED_KIND(float, 2) HWBED_KIND(double, 2)
HWBED_KIND(::__half, 2) HWBED_KIND(::__nv_bfloat16, 3)
template <bool> struct If {};
template <> struct If<true> { typedef int type; };

template <int I, class F> struct Parameter;
template <class A, class... R> struct Parameter<0, void(A, R...)> { typedef A type; };
template <int I, class A, class... R> struct Parameter<I, void(A, R...)> : Parameter<I - 1, void(R...)> {};

// It initializes any one number or pointer, with a lowest byte of 1, and notes the type.
struct Field {
  int* row;
  template <class T, typename If<Kind<T>::value != 0>::type = 0> __device__ operator T() const {
    const unsigned long long one = 1;
    row[0] = Kind<T>::value, row[1] = sizeof(T);
    unsigned char bytes[8] __attribute__((aligned(8)));
    memcpy(bytes, &one, 8);
    return *reinterpret_cast<T*>(bytes);
  }
};
template <int... I> struct Rows {};
template <class S, int... I> __device__ void fill(S*, int* table, Rows<I...>, long) {}
template <class S, int... I>
__device__ auto fill(S* to, int* table, Rows<I...>, int) -> decltype(void(S{Field{table + I}...})) {
  new (to) S{Field{table + 3 * I}...};
}
// Braces around nested structs and arrays may be left out, so the longest list reaches every field.
template <class S, int... I> __device__ void fill_longest(S* to, int* table, Rows<I...> rows, long) {
  fill(to, table, rows, 0);
}
template <class S, int... I, typename If<(sizeof...(I) < MOST)>::type = 0>
__device__ auto fill_longest(S* to, int* table, Rows<I...>, int)
    -> decltype(void(S{Field{table + I}..., Field{table}})) {
  fill_longest(to, table, Rows<I..., sizeof...(I)>{}, 0);
}
template <class T> __device__ void note(const void* start, const T& field, int* row) {
  row[0] = Kind<T>::value, row[1] = sizeof(T), row[2] = (const char*)&field - (const char*)start;
}
}
extern "C" __global__ void hwbed_fields(void* memory, int* table) {
  using namespace hwbed_probe;
  auto* to = static_cast<Parameter<INDEX, decltype(ENTRY)>::type*>(memory);
  BODY
}
"""


class Field(NamedTuple):
    offset: int
    type: str
    """As PTX would name it, such as u32 or bf16; or pointer64."""


def fields_of(
    compile_with: Callable[[str], Program], entry: str, index: int, size: int, names: Sequence[str]
) -> list[Field]:
    """Return the named fields of parameter `index`; or with no names all, nested ones too, in order."""
    from hwbed.emu.ptx.interpreter import Interpreter  # It loads numba.

    notes = "".join(f"note(to, to->{name}, table + {3 * row});\n" for row, name in enumerate(names))
    probe = _PROBE.replace("MOST", str(_MOST_FIELDS)).replace("INDEX", str(index))
    probe = probe.replace("BODY", notes or "fill_longest(to, table, Rows<>{}, 0);").replace("ENTRY", entry)
    program = compile_with(f'\n#line 1 "the struct\'s fields"\n{probe}')
    device = Interpreter(program.architecture)
    memory = device.empty((size,), np.uint8, "struct", zeroed=True)
    table = device.empty((len(names) or _MOST_FIELDS, 3), np.int32, "table", zeroed=True)
    device.launch(Call(program, "hwbed_fields", (1, 1, 1), (1, 1, 1), 0, [memory, table]))
    rows = device.to_host(table).copy()
    if not names:
        rows, marked = rows[rows[:, 0] > 0], np.flatnonzero(device.to_host(memory))
        is_plain = len(marked) == len(rows) > 0 and (np.diff([*marked, size]) >= rows[:, 1]).all()
        if not is_plain or device.to_host(memory).max() != 1:
            raise InputError(
                f"parameter {index + 1} of {entry} is not a plain struct of numbers and pointers. "
                "Give its fields by name, as in {input: x, shape.rows: m}."
            )
        rows[:, 2] = marked
    for name, (kind, *_) in zip(names, rows, strict=False):
        if not kind:
            raise InputError(f"the field `{name}` is no number or pointer. Name each of its own fields.")
    return [Field(int(offset), f"{_KINDS[kind]}{8 * width}") for kind, width, offset in rows]
