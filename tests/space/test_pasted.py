"""`tune check` on pasted text: C++, compilers' errors and the profiler's names."""

import json
import textwrap
import time
from pathlib import Path

import pytest
import typer
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from tiletune import TiletuneError
from tiletune.audit.sampling import Sampler, Scope
from tiletune.cli.check import check
from tiletune.codegen.render import render
from tiletune.space.families import FAMILIES, parse_config
from tiletune.space.pasted import read_pasted
from tiletune.space.target import TARGETS

EXAMPLES = sorted((Path(__file__).parents[2] / "examples/check").glob("*.cu"))
TAIL = ", LinearCombination<float, 4>, GemmIdentityThreadblockSwizzle<>, 3"
DEFAULTS = "DefaultGemmConfiguration<OpClassTensorOp, Sm80, half_t, half_t, float, float>"


def gemm(element="half_t", tile="GemmShape<128, 128, 32>", rest="", template="Gemm"):
    return (
        f"cutlass::gemm::device::{template}<{element}, RowMajor, {element}, ColumnMajor, float, "
        f"RowMajor, float, OpClassTensorOp, Sm80, {tile}, GemmShape<64, 64, 32>, "
        f"GemmShape<16, 8, 16>{rest}>"
    )


def hopper(
    tile="Shape<_128, _128, _64>",
    stages="StageCountAutoCarveout<static_cast<int>(sizeof(typename Store::SharedStorage))>",
    store="TmaWarpSpecializedCooperative",
):
    return f"""
        using Store = typename cutlass::epilogue::collective::CollectiveBuilder<
            Sm90, OpClassTensorOp, {tile}, Shape<_2, _1, _1>, EpilogueTileAuto, float, float,
            half_t, RowMajor, 8, half_t, RowMajor, 8, {store}>::CollectiveOp;
        using Loop = typename cutlass::gemm::collective::CollectiveBuilder<
            Sm90, OpClassTensorOp, half_t, RowMajor, 8, half_t, ColumnMajor, 8, float,
            {tile}, Shape<_2, _1, _1>, {stages}, KernelTmaWarpSpecializedCooperative>::CollectiveOp;
        using Kernel = cutlass::gemm::kernel::GemmUniversal<Shape<int, int, int>, Loop, Store>;
    """


def run(text, *words):
    app = typer.Typer()
    app.command()(check)
    return CliRunner().invoke(app, ["-", "--json", *map(str, words)], input=text)


def verdicts(text, *words):
    return [json.loads(line) for line in run(text, *words).stdout.splitlines()]


def tiles(text):
    return [reading.keys.get("tile") for reading in read_pasted(text)[0]]


@pytest.mark.parametrize(
    ("before", "tile", "after"),
    [
        ("#define D 32 // deep\nstatic int const kS = 2 * (30 + 2);", "GemmShape<kS, 128, D>", ""),
        ("typedef GemmShape<32, 256, 32> B;", "GemmShape<B::kM * 2, B::kN / sizeof(half), 32>", ""),
        ("struct Big { using T = GemmShape<64, 128, 32>; }; using T = int;", "Big::T", ""),
        (
            "struct A { enum { kM = 64 }; }; struct B : public A {};",
            "GemmShape<B::kM, 128, 32>",
            "",
        ),
        ("template <int M, int K = 32> using T = GemmShape<M, 2 * M, K>;", "T<64>", ""),
        ("using T = int; void f() { using T = GemmShape<64, 128, 32>;", "T", "}"),
        ("void f() { using T = int; } using T = GemmShape<64, 128, 32>;", "T", ""),
        ("namespace a::b { using T = GemmShape<64, 128, 32>; } namespace c = a::b;", "c::T", ""),
        ("namespace a { using T = GemmShape<64, 128, 32>; } using namespace a;", "T", ""),
        ("#if 0\nusing T = int;\n#else\nusing T = GemmShape<64, 128, 32>;\n#endif", "T", ""),
        ("// using T = int;\nusing T = GemmShape<64, 128, 32>; /* using T = int; */", "T", ""),
        (
            "template <class E> struct Of { using T = int; };"
            "template <> struct Of<float> { using T = GemmShape<64, 128, 32>; };",
            "typename Of<float>::T",
            "",
        ),
        (
            "constexpr bool kWide = std::is_same_v<float, double> || sizeof_bits_v<half> > 16;",
            "std::conditional_t<kWide, int, GemmShape<kWide ? 1 : 64, 128, 32>>",
            "",
        ),
        (
            "template <int M> struct Wide { using T = GemmShape<M, 128, 32>; };"
            "template <template <int> class Kind> using Of = typename Kind<64>::T;",
            "Of<Wide>",
            "",
        ),
        (
            "namespace n { template <int M> struct Wide { using T = GemmShape<M, 128, 32>; };"
            "template <template <int> class Kind> using Of = typename Kind<64>::T;",
            "Of<Wide>",
            'void f() { printf("Gemm<%d, %d>", 1, 2); } }',
        ),
        ("", "GemmShape<\n64 ,\n128 ,\n32 \n>", ""),
        (
            "template <int M> void f() { if constexpr (M > 64) { skipped(); } else {",
            "GemmShape<M, 128, 32>",
            "} } int main() { f<64>(); f<256>(); }",
        ),
        (
            "template <class T> void inner() {",
            "T",
            "} template <int M> void outer() { inner<GemmShape<M, 128, 32>>(); }"
            "int main() { outer<64>(); }",
        ),
        ("#define TILE(m, k) GemmShape<m, 2 * (m), k>", "TILE(64, 32)", ""),
        (
            "#define WIDE 0\n#if WIDE\nusing T = int;\n#else\nusing T = GemmShape<64, 128, 32>;"
            "\n#endif",
            "T",
            "",
        ),
        (
            "My device::Gemm<...> fails.\n...\nusing T = GemmShape&lt;64, 128, 32&gt;;",
            "T",
            "\u2026",
        ),
        (
            "Hi, it doesn't build (on an A10, \"CUDA 12:\n```cpp\nusing T = GemmShape<64, 128, 32>;"
            "\n```\nI'm using this kernel {sic:\n```",
            "T",
            "```\nWhat's wrong?",
        ),
    ],
)
def test_names_are_followed_as_a_compiler_would(before, tile, after):
    assert tiles(f"{before}\nusing G = {gemm(tile=tile)};\n{after}") == ["64x128x32"]


def test_each_kernel_has_its_own_verdict_and_line(tmp_path):
    (tmp_path / "k.cu").write_text(f"\n\nusing B = {gemm('float')};\nusing C = {gemm('Lost')};")
    text = f"using A = {gemm()};\ncutlass::reference::device::Gemm<A, B, C, D, E, F, G, H> oracle;"
    found = [(each["line"], each["legal"]) for each in verdicts(text, tmp_path / "k.cu")]
    assert found == [(1, True), (3, False), (4, None)]
    assert run(text, tmp_path / "k.cu").exit_code == 1


@pytest.mark.parametrize(
    "form",
    [
        "It built with using E = half_t; but not with using E = float;\nusing G = {};",
        "using E = half_t;\nusing G = {};\nIt fails once I write `using E = float;`",
        "#ifdef HALF\nusing E = half_t;\n#else\nusing E = float;\n#endif\nusing G = {};",
        "using E = half_t;\nusing G = {0};\nand then\nusing E = float;\nusing G = {0};",
        "void f() {{ using E = half_t; using G = {}; }}\nIt fails with\nusing E = float;",
        "using E = half_t;\nusing G = {};\nIt fails with `E = cutlass::float_e4m3_t`.",
        "#define RUN(E) \\\n  {{ using G = {}; }}\nvoid f() {{\nRUN(half_t);\nRUN(float);\n}}",
        "using E =\n#if SMALL\nhalf_t\n#else\nfloat\n#endif\n;\nusing G = {};",
        "template <class E> struct R {{ using G = {}; }}; R<half_t> a; R<float> b;",
    ],
)
def test_every_meaning_of_an_alias_is_judged(form):
    assert [each["legal"] for each in verdicts(form.format(gemm("E")))] == [True, False]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (gemm(rest=", MyEpilogue<float, 4>"), "the epilogue is 'MyEpilogue<float, 4>'"),
        (gemm(rest=", LinearCombination<float, 4, Sum>"), "epilogue_acc is 'Sum'"),
        (gemm(rest=", LinearCombination<float, 4>, MySwizzle"), "the swizzle is 'MySwizzle'"),
        (gemm("cutlass::int4b_t"), "dtype_a is 'int4b_t'"),
        (gemm(template="SparseGemm"), "the rules cover Gemm"),
        (f"template <class E> struct R {{ using G = {gemm('E')}; }};", "the parameter E"),
        (f"using E = half_t;\n#define MAKE(E) \\\n using G = {gemm('E')};\n", "the parameter E"),
        (
            "template <class E> struct Of { using T = half_t; };"
            f"template <> struct Of<float> {{ using T = int; }}; using G = {gemm('Of<Lost>::T')};",
            "dtype_a is 'Of<...>::T'",
        ),
        (gemm(rest=", ..."), "`...` stands for some arguments"),
        (gemm(rest=f"{TAIL}, 8, 8, OpMultiplyAdd"), "the flag is 'OpMultiplyAdd'"),
        (gemm(tile=f"{DEFAULTS.replace('TensorOp', 'Simt')}::ThreadblockShape"), "tile is"),
        (gemm(tile=f"{DEFAULTS}::WarpShape"), "tile is"),
        (hopper().replace("Sm90", "Sm100", 1), "the epilogue has arch sm100"),
        (hopper().replace("typename Store::SharedStorage", "Other"), "stages is"),
        (hopper().replace("half_t, RowMajor, 8, ", "", 1).split("using K")[0], "lacks some"),
        (hopper(stages="Stages"), "stages is 'Stages'"),
        (hopper(store="TmaWarpSpecializedCooperative, MyFusion"), "the fusion is 'MyFusion'"),
        (hopper().replace("using Store", "using Other"), "the epilogue is 'Store'"),
    ],
)
def test_what_is_not_read_whole_is_not_legal(text, named):
    (found,) = verdicts(text)
    assert found["legal"] is None
    assert named in found["reasons"][0]["message"]
    assert isinstance(run(text).exception, TiletuneError)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_is_read_however_it_was_saved(encoding):
    text = f"// Ren\xe9's kernel\r\nusing\xa0E = \x1b[1mhalf_t\x1b[0m;\r\nusing G = {gemm('E')};"
    assert [(each["line"], each["legal"]) for each in verdicts(text.encode(encoding))] == [
        (3, True)
    ]


@pytest.mark.parametrize("margin", ["{:3}  ", "{}: ", "{:4} | ", "src/a.cu:{}:", "> ", "+"])
def test_margins_are_not_code(margin):
    lines = textwrap.dedent(hopper()).strip().split("\n")
    text = "\n".join(margin.format(number) + line for number, line in enumerate(lines, 8))
    assert [(each["line"], each["legal"]) for each in verdicts(text)] == [(7, True)]


def test_a_patch_is_read_as_applied():
    assert tiles(gemm(tile="\n-  GemmShape<1, 2, 3>\n+  GemmShape<64, 128, 32>\n")) == ["64x128x32"]


def test_a_first_argument_may_be_a_template():
    assert tiles(gemm("complex<float>")) == ["128x128x32"]


def test_another_kind_of_kernel_is_named_and_leaves_the_status_alone():
    text = f"using A = {gemm()};\nusing B = {gemm(template='Symm')};"
    assert [each["legal"] for each in verdicts(text)] == [True, None]
    assert run(text).exit_code == 0


def test_a_kernel_too_large_for_its_tag_says_how_to_name_the_gpu():
    text = gemm(rest=TAIL.replace(", 3", ", 12"))
    assert "arch_tag=sm80" in verdicts(text)[0]["notes"][0]
    assert verdicts(text, "arch_tag=sm80", "arch=sm90")[0]["legal"]


def test_a_key_supplies_an_argument_that_was_not_read():
    assert verdicts(gemm(tile="Lost"), "tile=128x128x32")[0]["legal"]


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        (gemm(rest=", LinearCombination<float, 4>", template="GemmBatched"), None),
        (gemm(template="GemmSplitKParallel"), None),
        (gemm(rest=", LinearCombination<float, 4, half_t>"), "epilogue_has_the_kernels_types"),
        (gemm(rest=", LinearCombination<half_t, 8, float>"), "epilogue_has_the_kernels_types"),
        (gemm(rest=", LinearCombinationRelu<float, 3>"), "output_vector_exists"),
        (gemm(tile="GemmShape<96, 128, 32>", rest=", MyEpilogue"), "warps_divide_tile"),
        (gemm(rest=", LinearCombination<float, 4>, ThreadblockSwizzleStreamK"), "schedule_applies"),
        (gemm(rest=TAIL, template="GemmBatched"), "swizzle_suits_the_kernel"),
        (gemm(rest=TAIL.replace("Identity", "Horizontal")), "swizzle_suits_the_kernel"),
        (gemm(rest=f"{TAIL}, {DEFAULTS}::kAlignmentA"), None),
        (gemm(tile="GemmShape<96, 128, 32>", rest=", ..."), "warps_divide_tile"),
        (gemm("half"), "instruction_exists"),
        ("device::Gemm<half, RowMajor, half, RowMajor, half, RowMajor>", None),
        (
            "using ThreadblockShape = GemmShape<96, 64, 32>;"
            "using WarpShape = GemmShape<64, 64, 32>;"
            "using InstructionShape = GemmShape<16, 8, 16>;",
            "warps_divide_tile",
        ),
        (hopper(), None),
        (hopper().replace("::CollectiveOp", "", 1), "kernel_takes_collectives"),
        (hopper().replace("int, int, int", "int, int"), "problem_shape_suits_the_kernel"),
        (hopper().replace("Store>;", "DefaultEpilogue<A, B>>;"), "epilogue_suits_the_schedule"),
        (hopper().replace("RowMajor", "Stride<int64_t, Int<1>, Int<0>>"), None),
        (
            hopper(tile="decltype(make_shape(Int<64>{}, _128{}, _64{}))"),
            "tile_m_suits_the_schedule",
        ),
        (hopper(stages="StageCountAuto"), "stages_leave_room_for_the_epilogue"),
        (hopper(stages="StageCount<8>"), "fits_shared_memory"),
        (hopper(store="TmaWarpSpecialized"), "epilogue_suits_the_schedule"),
        (hopper(store="EpilogueScheduleAuto, LinCombEltAct<ReLu, half_t>"), "epilogue_can_fuse"),
        ("cutlass_tensorop_f16_s16816gemm_f16_256x128_32x3_tn_align8", None),
        ("cutlass_80_tensorop_s16816gemm_bf16_256x128_64x5_nn_align8", "fits_shared_memory"),
        ("cutlass_simt_sgemm_128x128_8x2_nt_align1", None),
        (
            "1,gemm,cutlass3x_sm90_tensorop_s64x128x16gemm_f16_f16_f32_void_f16_64x128x64_2x1x1_0_"
            "tnn_align8_warpspecialized_cooperative_epi_tma,passed",
            "tile_m_suits_the_schedule",
        ),
    ],
)
def test_kernels_of_every_form_are_judged(text, rule):
    (found,) = verdicts(text)
    assert found["legal"] == (rule is None)
    assert rule is None or found["reasons"][0]["rule"] == rule


ERROR = "/opt/include/cutlass/gemm/device/gemm.h(264): error: incomplete type is not allowed\n"
PARAMETERS = gemm("E_", "Tile_")
BINDINGS = "E_=float, Tile_=cutlass::gemm::GemmShape<128, 128, 32>"
NVCC = (
    f'  detected during instantiation of class "{PARAMETERS} [with {BINDINGS}]" at line 9 of a.cu\n'
)


@pytest.mark.parametrize(
    "log",
    [
        ERROR + "    using GemmKernel = typename kernel::DefaultGemm<\n       ^\n" + NVCC,
        ERROR + "\n".join(NVCC[start : start + 70] for start in range(0, len(NVCC), 70)),
        (ERROR + NVCC).replace("\n", "\r\n"),
        f"a.h:1:2: In instantiation of 'class {gemm('float')}':\n  264 | using E = int;\n",
        f"a.cu:9:1:   required from 'void {PARAMETERS}::run() [with E_ = float; Tile_ = "
        f"GemmShape<128, 128, 32>]'",
        ERROR + NVCC.replace("=float", "=Mine") + "void f() { using Mine = float; }",
    ],
    ids=["nvcc", "wrapped", "windows", "gcc", "gcc-bindings", "with-source"],
)
def test_a_compilers_error_is_read(log):
    (found,) = verdicts(log)
    assert (found["keys"]["dtype_a"], found["fix"]["instruction"]) == ("f32", "16x8x8")


def test_an_error_shows_the_faults_of_a_built_main_loop():
    stride, one = "cute::tuple<int64_t, cute::C<1>, int64_t>", "cute::tuple<_1, _1, _1>"
    (found,) = verdicts(
        f'instantiation of "kernel::GemmUniversal<cute::tuple<int, int, int>, CollectiveMma<'
        f"MainloopSm90TmaGmmaWarpSpecialized<4, {one}, KernelTmaWarpSpecializedCooperative>, "
        f'cute::tuple<_64, _128, _64>, half_t, {stride}, half_t, {stride}, Mma>, Store, void>"'
    )
    assert found["reasons"][0]["rule"] == "tile_m_suits_the_schedule"
    assert (found["keys"]["layout_a"], found["keys"]["layout_b"]) == ("row", "col")


@pytest.mark.parametrize("backtrace", ["", NVCC.replace("=float", "=Hidden")])
def test_an_assertion_names_its_rule_where_the_arguments_are_hidden(backtrace):
    assertion = 'static assertion failed with "Number of iterations must be non-zero"'
    log = ERROR.replace("incomplete type is not allowed", assertion) + backtrace
    (found,) = verdicts(log)
    assert (found["legal"], found["reasons"][0]["rule"]) == (False, "threads_share_copies")


def test_a_kernel_that_failed_to_compile_is_not_called_legal():
    (found,) = verdicts(ERROR + NVCC.replace("=float", "=cutlass::half_t"))
    assert found["legal"] is None
    assert "incomplete type" in found["reasons"][0]["message"]


@pytest.mark.slow
def test_a_long_error_takes_linear_time():
    def seconds(count):
        noise = (
            "[ 3%] Building CUDA object k{0}.cu.o (a<b, c\n" + ERROR + NVCC.replace(" 9 ", " {0} ")
        )
        text = "".join(map(noise.format, range(count))) + f"using G = {gemm('float')};"
        start = time.process_time()
        assert len(read_pasted(text)[0]) == 1
        return time.process_time() - start

    assert seconds(12_000) < 30 * seconds(1200)  # about 5 MB


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "archs"), [("cutlass2x", ("sm70", "sm89")), ("cutlass3x", ("sm90", "sm100"))]
)
def test_what_is_emitted_reads_back(family, archs):
    targets = [TARGETS[arch] for arch in archs]
    scope = Scope(("gemm", "grouped", "trmm"), ("f16", "e4m3", "tf32"), targets, {}, targets[-1])
    cases = Sampler(FAMILIES[family], scope, 0).sample(100, 0)
    assert len(cases) == 100
    for config in (case.config for case in cases):
        (found,) = verdicts(render(FAMILIES[family], [config]))
        assert found["legal"]
        assert parse_config(found["keys"])[0].kernel_name == config.kernel_name


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.data())
def test_damaged_source_is_read_or_refused(data):
    text = data.draw(st.sampled_from([*map(Path.read_text, EXAMPLES), textwrap.dedent(hopper())]))
    start = data.draw(st.integers(0, len(text)))
    filler = data.draw(st.text("<>(),;:=/*0A \n", max_size=4))
    done = run(text[:start] + filler + text[start + data.draw(st.integers(0, 30)) :])
    assert isinstance(done.exception, TiletuneError | SystemExit | None)


@pytest.mark.compiler
@pytest.mark.parametrize("name", ["grouped_simt.cu", "sm90_tag.cu"])
def test_the_compilers_error_gets_the_same_answer_as_the_source(name):
    from tiletune.codegen.nvcc import compile_library
    from tiletune.codegen.toolchain import find_toolchain
    from tiletune.system.processes import ProcessGroup

    source = EXAMPLES[0].with_name(name)
    compiled = compile_library(find_toolchain(90), source.read_text(), 90, ProcessGroup())
    assert compiled.binary is None
    found = verdicts(compiled.log) + verdicts(compiled.log, source) + verdicts("", source)
    assert [(each["reasons"], each["fix"]) for each in found] == [
        (found[-1]["reasons"], found[-1]["fix"])
    ] * 3


STAGED = f"using G = {gemm(rest=TAIL.removesuffix('3') + 'S')};"


def either(macro, first, second):
    return f"#ifdef {macro}\nconstexpr int {first};\n#else\nconstexpr int {second};\n#endif\n"


@pytest.mark.parametrize(("second", "stages"), [("B", {2, 5, 10, 25}), ("A", {5, 10})])
def test_the_branches_of_different_conditions_are_combined(second, stages):
    text = either("A", "X = 1", "X = 5") + either(second, "Y = 5", "Y = 2")
    readings, _ = read_pasted(f"{text}constexpr int S = X * Y;\n{STAGED}")
    assert {reading.keys["stages"] for reading in readings} == stages


@pytest.mark.parametrize(
    "text",
    [
        f"const int S = 30; namespace a {{ const int S = 3; {STAGED.replace(' S>', ' ::S>')} }}",
        f"const int S = 3; struct K {{ static const int S = 30; }}; void K::f() {{ {STAGED} }}",
        f"const int S = 30; void f() {{ for (int S : {{2}}) {{}} {{ int S; }} {STAGED} }}",
        "template <class T> constexpr int V = 3; template <> constexpr int V<float> = 30;"
        f"constexpr int S = V<float>; {STAGED}",
    ],
)
def test_a_name_has_the_meaning_that_the_compiler_gives_it(text):
    assert [reading.keys["stages"] for reading in read_pasted(text)[0]] == [30]


@pytest.mark.parametrize(
    "text",
    [
        f"int S = 3; {STAGED}",
        f"const int S = 3; void f(int S) {{ {STAGED} }}",
        f"const int S = 3; void f(const int &S) {{ {STAGED} }}",
        f"const int S = 3; void f() {{ int S = 4; {STAGED} }}",
        f"const int S = 3; void f() {{ for (int S = 2; S < 5; ++S) {{ {STAGED} }} }}",
        f"const int S = 3; void f() {{ for (int S : {{2, 4}}) {{ {STAGED} }} }}",
        f"const int S = 3; auto f = [](int S) {{ {STAGED} }};",
        f"const int S = 3; struct K {{ int S; {STAGED} }};",
        f"struct K {{ const int S = 3; {STAGED} }};",
        f"const float S = 3; {STAGED}",
        f"template <class T, int N> struct LinearCombination {{}}; using G = {gemm(rest=TAIL)};",
        gemm(rest=TAIL.replace("4>", "4, float, float, Mine>")),
        hopper().replace("float, float", "float, Mine"),
        hopper().replace("half_t, RowMajor", "half_t, Mine", 1),
        "using ThreadblockShape = GemmShape<64, 64, 9>; using WarpShape = GemmShape<16, 64, 9>;"
        "using K = DefaultDepthwiseDirect2dConvFprop<A, B, C, D, ThreadblockShape, WarpShape>;",
    ],
)
def test_an_argument_that_is_not_what_it_seems_gets_no_verdict(text):
    assert [verdict["legal"] for verdict in verdicts(text)] == [None]


def test_an_epilogue_may_have_cutlasss_options():
    options = "4, float, float, ScaleType::NoBetaScaling, FloatRoundStyle::round_to_nearest>"
    assert verdicts(gemm(rest=TAIL.replace("4>", options)))[0]["legal"]


def test_a_call_that_deduces_its_arguments_is_not_passed_over():
    text = f"template <int S> void f(Int<S>) {{ {STAGED} }} void g() {{ f<3>(a); f(b); }}"
    assert {verdict["legal"] for verdict in verdicts(text)} == {True, None}
