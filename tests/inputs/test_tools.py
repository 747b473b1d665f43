"""The files that PyTorch, cuBLASLt and CUTLASS write."""

import pytest
from input_samples import GROUPS, HEURISTICS, LINEAR, LOG, PROFILER, TUNABLEOP, lt_line, read

from tiletune import Problem, TiletuneError

LAYER = Problem.gemm(8, 96, 64)


def test_tunableop_calls_are_column_major():
    more = (
        "GemmAndBiasTunableOp_double_NT,nt_5_6_7\n"
        "GemmStridedBatchedTunableOp_BFloat16_TT,tt_5_6_7_B_3_ld_7_6_5\n"
        "# GemmTunableOp_Half_NN,nn_1_1_1\n"
    )
    assert read(TUNABLEOP + more).problems == [
        Problem.gemm(8, 96, 64, dtype="f16"),
        Problem.gemm(48, 32, 16, dtype="e5m2", scales="tensor"),
        Problem.gemm(6, 5, 7, dtype="f64", layout="cr", bias=True),
        Problem.gemm(6, 5, 7, layout="cc", batch=3),
    ]


def test_a_log_counts_each_launch_once():
    reading = read(LOG * 3 + lt_line(*LINEAR, level="Api", function="cublasLtMatmulAlgoCheck"))
    assert [(problem, problem.weight) for problem in reading.problems] == [(LAYER, 3)]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (lt_line(*LINEAR, level="Api", function="cublasLtMatmulAlgoGetHeuristic"), LAYER),
        ('{"event": "start"}\n(worker 3) ' + lt_line(*LINEAR) + "adam beta=0.9\n", LAYER),
        (lt_line(*LINEAR).replace("] ", "] \n"), LAYER),
        (lt_line((96, 64, "order=ORDER_ROW"), (64, 8), (96, 8)), LAYER),
        (
            lt_line(*((*size, "order=ORDER_ROW") for size in ((8, 64), (64, 96), (8, 96)))),
            Problem.gemm(8, 96, 64, layout="rr"),
        ),
        (
            lt_line((96, 64), (8, 64), (96, 8, "batchCount=5"), "transb=OP_T", beta=1),
            Problem.gemm(8, 96, 64, layout="cr", batch=5, beta=1),
        ),
        (
            lt_line(*LINEAR, dtype="R_32F").replace("COMPUTE_32F", "COMPUTE_32F_FAST_TF32"),
            Problem.gemm(8, 96, 64, dtype="tf32"),
        ),
        (
            lt_line(*LINEAR[:3], "transa=OP_T fastAccumulationFlag=1", dtype="R_8F_E4M3"),
            Problem.gemm(8, 96, 64, dtype="e4m3", scales="tensor", fast_accum=True),
        ),
    ],
    ids=range(8),
)
def test_a_logged_call(content, problem):
    assert read(content).problems == [problem]


def test_what_is_tuned_differently_is_noted():
    reading = read(
        lt_line((64, 96, "ld=80"), *LINEAR[1:3], "transa=OP_T epilogue=EPILOGUE_GELU_BIAS")
    )
    assert reading.problems == [Problem.gemm(8, 96, 64, bias=True)]
    assert "without their GELU epilogue" in str(reading.notes)
    assert "wider stride" in str(reading.notes)
    assert "is f32 in the file" in str(
        read(PROFILER.replace("n,bf16:column,1", "n,f32:col,1")).notes
    )


def test_a_printed_profiler_report_of_several_operations():
    head = "Problem,Provider,OperationKind,Operation"
    report = (
        f"   Runtime: 0.1 ms\n\nCSV Results:\n\n{PROFILER}\n=====\n  Math: 1, 2, 3 GFLOP/s\n"
        f"{head},m,n,A,side_mode,fill_mode,diag_type,B,D,op_class\n"
        "1,CUTLASS,trmm,tf32_trmm,8,4,f32:column,left,lower,unit,f32:column,f32:column,tensorop\n"
        f"{head},m,n,k,A,B,C,problem-sizes\n"
        "1,CUTLASS,grouped_gemm,k,,,,f16:row,f16:column,f16:column,'[1x2x3][4x5x6]'\n"
    )
    assert read(report).problems == [
        LAYER,
        Problem.trmm(4, 8, dtype="tf32", side="right", fill="upper", diag="unit"),
        Problem.grouped([(2, 1, 3), (5, 4, 6)], dtype="f16"),
    ]


def test_only_a_column_major_output_exchanges_m_and_n():
    fp8 = HEURISTICS[0] | {"layout": "ttt", "dtype_a": "e4m3", "dtype_b": "e4m3"}
    assert read([*HEURISTICS, fp8]).problems == [
        Problem.gemm(8, 96, 64, dtype="f16"),
        Problem.gemm(
            96, 8, 64, dtype="e4m3", layout="rr", scales="tensor", fast_accum=True, out_dtype="f16"
        ),
    ]


@pytest.mark.parametrize(
    "content",
    [
        GROUPS,
        *(
            f"{title}\n{GROUPS}"
            for title in ("Expert shapes", "Problem sizes", "Shapes", "i MxNxK")
        ),
        "# MxNxK\n24x32x64\n\n0 X 32 X 64\n1,024x16x8 # the largest\n",
        "Problem sizes\n24x32x64\n0x32x64\n1024x16x8",
        "0,24x32x64\n1;0x32x64\n2\t1024.0x16x8\n",
    ],
)
def test_the_lines_of_a_grouped_file_are_one_problem(content):
    assert read(content).problems == [Problem.grouped([(24, 32, 64), (0, 32, 64), (1024, 16, 8)])]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("GemmTunableOp_c10::complex<Half>_NN,nn_1_2_3", "type c10::complex<Half>"),
        ("ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,tn_1_2_3", "e4m3 by e5m2"),
        ("ScaledGemmTunableOp_Float8_e4m3fnuz_TN,tn_1_2_3", "type Float8_e4m3fnuz"),
        ("GemmTunableOp_Half_TN,tn_1_0_3", "empty"),
        (lt_line(*LINEAR[:3], "transa=OP_T aScaleMode=BLK128x128_32F"), "block scales"),
        (lt_line(*LINEAR, dtype="R_4I"), "type R_4I"),
        (lt_line((64, 96, "order=ORDER_COL32"), *LINEAR[1:]), "ORDER_COL32"),
        (lt_line(*LINEAR[:3]), "make no product"),
        (lt_line(*LINEAR)[:150], "cut short"),
        (PROFILER.replace(",gemm,", ",conv2d,"), "conv2d is not a product"),
        (PROFILER.replace(",gemm,", ",blockwise_gemm,"), "block scales"),
        (PROFILER.replace("bf16:row", "bf16:nk32"), "layout nk32"),
        (PROFILER[:-60], "cut short"),
    ],
    ids=lambda each: each[:30],
)
def test_what_cannot_be_tuned_is_skipped(content, reason):
    reading = read(content)
    (skip,) = reading.skipped
    assert reading.problems == []
    assert reason in skip.reason


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (TUNABLEOP + "GemmTunableOp_Half_TN,tn_1_2\n", "line 4: the signature 'tn_1_2'"),
        (TUNABLEOP + ",tn_1_2_3\n", "line 4: the operator is missing"),
        ("[1][cublasLt][7][Api][cublasLtCreate] handle=0X1\n", "CUBLASLT_LOG_LEVEL=2"),
        (PROFILER.replace("bf16:row", "bf16"), "line 2: A is 'bf16'"),
        (GROUPS + "3 8x8\n", "line 4: '3 8x8' is not a group"),
        ("8x8\n" + GROUPS, "line 1: '8x8' is not a group"),
        ("1,128x8x8\n", "line 1: 1,128 may be one number, or an index and m"),
    ],
    ids=lambda each: each[:30],
)
def test_a_broken_line_is_refused(content, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        read(content)
