"""Taking a kernel's own code from a file that has host code and missing headers."""

import re

import numpy as np
import pytest
from cuda_runs import compiled, run

from hwbed import InputError
from hwbed.emu.cuda.compiler import compile_source
from hwbed.emu.cuda.device_code import device_code

KERNEL = "__global__ void k(float* out) { *out = used(out); }\n"


def kept(tmp_path, text):
    (tmp_path / "a.cu").write_text(text + KERNEL)
    found = device_code(tmp_path / "a.cu", [], {"k"}, lambda name: False).headers["hwbed-0"]
    assert found.count("\n") == (text + KERNEL).count("\n") + 2
    return "".join(found.split("\n", 1)[1].split()).removesuffix("".join(KERNEL.split()))


@pytest.mark.parametrize(
    "text",
    [
        "template <class T, int N = (3 > 2)> __device__ std::enable_if_t<N, T> used(T x) { return x; }",
        "constexpr int a = 1 << 3, b[] = {1'000, a}; static const int used(2 + b[0]);",
        "typedef struct { int a; } other, used;",
        "typedef float (*used)(float);",
        "auto test(...) -> int; using used = decltype(detail::test(0));",
        "enum class Mode : int { first, used };",
        "struct alignas(16) used final : Base<int> { __device__ used() : a{1}, b(2) {} };",
        "struct used { used(const used&) = default; };",
        "namespace a::b { inline namespace c { using used = float; } } using namespace a;",
        'extern "C" { __constant__ float used[2] __attribute__((aligned(8))) = {1, 2}; }',
        "#define D __device__\n#define INLINE D inline\nINLINE int inner();\n#define used(x) inner()\n",
        "#define MAKE(n) __device__ int n##d() { return 1; }\nMAKE(use)\n",
        "#define BEGIN namespace n {\n#define END }\nBEGIN __device__ int used(); END\n",
        "__device__ float2 operator+(float2 a, float2 b) { return a; }",
        "template <class T> struct used; template <> struct used<int> { typename T::type (*f)(int); };",
        'C10_HOST_DEVICE int used() { asm("{ \\" }}"); return \'}\'; }',
    ],
)
def test_what_the_kernel_needs_stays(tmp_path, text):
    assert kept(tmp_path, text + "\n") == "".join(text.split())


@pytest.mark.parametrize(
    "text",
    [
        "#include <torch/extension.h>\n",
        "torch::Tensor used(torch::Tensor x) { k<<<1, 1>>>([&] { return 0; }); return x; }",
        "__global__ void another(at::Half* x) {} struct Launcher { std::string name; };",
        "template <> __device__ float used<c10::Half>(c10::Half x) { return x; }",
        "template <> struct used<at::Half> { int a; };",
        "template __global__ void k<at::Half>(at::Half*);",
        'PYBIND11_MODULE(NAME, m) { m.def("k", R"(})"); }',
        "REGISTER(k, used)\nEXPORT(k);",
        "using namespace at; using torch::Tensor; static_assert(sizeof(Tensor));",
        "std::ostream& operator<<(std::ostream& s, used x) { return s; }",
        "template <class T> std::ostream& operator<<(std::ostream&, T); template <int> void used(Stream);",
        "__device__ void another() {\n#pragma unroll 4\nfor (;;); }",
        "static auto registry = Registry().add(k, {1, 2});",
    ],
)
def test_host_code_goes(tmp_path, text):
    assert kept(tmp_path, text + "\n") == ""


def test_a_struct_loses_only_its_host_functions(tmp_path):
    text = (
        "struct used { int a = f(1); public: std::string show() const { return s; } __device__ int g(); };\n"
    )
    assert kept(tmp_path, text) == "structused{inta=f(1);public:__device__intg();};"


def test_each_branch_may_open_the_same_function(tmp_path):
    text = "#if A\nvoid host(int) {\n#else\nvoid host(long) {\n#endif\n}\n"
    assert kept(tmp_path, text) == "#ifA#else#endif"


def test_the_right_overloads_and_branches_run(tmp_path):
    (tmp_path / "step.inc").write_text("x += ten;")
    source = f"""#include <torch/extension.h>
        #include <cuda.h>
        #include <vector>
        constexpr int ten = 10;
        constexpr int twice(int x) {{ return 2 * x; }}
        template <class T> __device__ int of(T) {{ return 1; }}
        template <> __device__ int of(at::Half) {{ return 2; }}
        #if CUDA_VERSION >= 12080
        template <> __device__ int of(float) {{ return 3; }}
        #endif
        __global__ void k(int* out) {{ int x = of(1.f);
        #include "{tmp_path / "step.inc"}"
          *out = twice(x); }}
        void launch(std::vector<torch::Tensor> all) {{ k<<<1, 1>>>(all[0].data_ptr<int>()); }}"""
    run(source, out := np.zeros(1, np.int32), block=1)
    assert out == [26] and not compiled(source, "sm_90").caveat


def test_a_missing_header_is_named_where_it_may_matter(tmp_path):
    path = tmp_path / "a.cu"
    path.write_text(
        '#include "config.h"\n__global__ void k(int* out) {\n#ifdef FAST\n*out = TILE;\n#endif\n}'
    )
    assert re.search("tests FAST.*config.h", compile_source(path, "sm_90", (), "k").caveat)
    assert not compile_source(path, "sm_90", ["-UFAST"], "k").caveat
    with pytest.raises(InputError, match=r'(?s)not found: config\.h.*a\.cu\(4\): error: identifier "TILE"'):
        compile_source(path, "sm_90", ["-DFAST"], "k")


def test_standard_algorithms_and_the_wmma_header():
    source = """#include <algorithm>
        #include <mma.h>
        __global__ void k(int* x) {
          x[0] = std::min(x[0], 5) + std::clamp(x[1], 0, 2) * sizeof(nvcuda::wmma::matrix_a*); }"""
    run(source, x := np.array([9, 7], np.int32), block=1)
    assert x[0] == 5 + 2 * 8
