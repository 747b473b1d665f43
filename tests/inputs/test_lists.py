import pandas as pd
import pytest
from input_samples import LIST, read

from tiletune import Problem, TiletuneError, limits

TWO = [Problem.gemm(16, 4096, 512), Problem.gemm(32000, 64, 1024)]
FRAME = pd.DataFrame({"K": [512, 1024], "M": [16.0, 32000.0], "N": [4096, 64], "us": [1.5, None]})


@pytest.mark.parametrize(
    "content",
    [
        "k,m,n\n512,16,4096\n1024,32000,64",
        "Shapes by M, N, K\n\nN;K;M\n4096;512;16\n;;\nprefill\n64;1024;32000\nTotal;1536;32016\n",
        'sep=,\n"M (tokens)" , "N" , "K"\n16.0,"4,096",5.12e2\n"32,000",64,1_024\n',
        "m;n;k\n16,0;4.096;512\n32.000;64;1.024\n",
        "m\tn\tk\n16\t4,096\t512\n32,000\t64\t1\u202f024\n",
        "| m | n | k |\n|---|--:|---|\n| 16 | 4096 | 512 |\n| 32000 | 64 | 1024 |\n",
        "# m  n  k\n16  4096  512  # decode\n# 1 2 3\n32000  64  1024\n",
        "m,n,k\n16,4096,512\nk,n,m\n1024,64,32000\n",
        "tokens,in_features,out_features,type\n16,512,4096,decode\n32000,1024,64,prefill\n",
        "Shape\n16x4096x512\n32000 \u00d7 64 \u00d7 1024\n",
        FRAME.to_csv(),
        FRAME.to_parquet(),
        *(FRAME.to_json(orient=each) for each in ("records", "columns", "index", "split", "table")),
        FRAME.to_json(orient="records", lines=True),
        FRAME[["M", "N", "K"]].to_dict("list"),
        {"version": [1, 2, 3], "gemms": [[16, 4096, 512], "32000x64x1024"]},
        {"a": {"shape": [16, 4096, 512]}, "b": {"m": "32,000", "n": 64, "k": 1024}},
        {"dtype": "bf16", "a": {"m": 16, "n": 4096, "k": 512}, "b": "32000x64x1024"},
        {"dtype": "bf16", "a": "16 \u00d7 4096 \u00d7 512", "b": [32000, 64, 1024]},
        "m,n,k,name\n16,4096,512\n32000,64,1024",
        "shape\n16\u00d74096\u00d7512\n32\u00a0000\u00d764\u00d71024\n".encode("cp1252"),
        '```json\n[{"m": 16, "n": 4096, "k": 512}, // decode\n"32000x64x1024",]\n```\n',
    ],
    ids=lambda content: ascii(content)[:30],
)
def test_a_list_reads_the_same_however_it_is_written(content):
    assert read(content).problems == TWO


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("m,n,k,B,Bias,beta\n1,2,3,4,YES,0.5", Problem.gemm(1, 2, 3, batch=4, bias=True, beta=0.5)),
        ("m,n,k,type\n1,2,3,torch.float16", Problem.gemm(1, 2, 3, dtype="f16")),
        ("m,n,k,num_experts\n9,2,3,4", Problem.experts(9, 2, 3, 4)),
        ("m,n,k,groups\n9,2,3,0.0", Problem.gemm(9, 2, 3)),
        ("m,n,k,layout\n1,2,3,Col/Row", Problem.gemm(1, 2, 3, layout="cr")),
        ("transA,transB,m,n,k\nN,T,1,2,3", Problem.gemm(2, 1, 3, layout="cr")),
        ("op,m,n,k,side,uplo\nTRMM,4,8,,R,U", Problem.trmm(4, 8, side="right", fill="upper")),
        ({"dtype": "half", "shapes": ["1x2x3"]}, Problem.gemm(1, 2, 3, dtype="f16")),
        (
            [{"m": 8, "n": 2, "k": 3, "expert_counts": [7, 1]}],
            Problem.experts(8, 2, 3, 2, expert_counts=[[7, 1]]),
        ),
        ("m,n,k,q_dtype_w\n1,2,3,torch.float8_e4m3fn", Problem.gemm(1, 2, 3, dtype="e4m3")),
        ("m,n,k,fmt,scale_dtype,res_out\n1,2,3,half,fp32,fp32", Problem.gemm(1, 2, 3, dtype="f16")),
        ("m,n,k,op,type\n1,2,3,decode,fp16", Problem.gemm(1, 2, 3, dtype="f16")),
        ("m,n,k,function\n1,2,3,cublasDgemm", Problem.gemm(1, 2, 3, dtype="f64")),
        ("m,n,k,batch_size\n8,2,3,8", Problem.gemm(8, 2, 3)),
        ("op,m,n\ndtrmm,4,8", Problem.trmm(4, 8, dtype="f64")),
        ({"torch_dtype": "half", "shapes": ["1x2x3"]}, Problem.gemm(1, 2, 3, dtype="f16")),
        ({"defaults": {"dtype": "f32"}, "all": ["1x2x3"]}, Problem.gemm(1, 2, 3, dtype="f32")),
        ({"m": [1], "n": [2], "k": [3], "elem": ["f32"]}, Problem.gemm(1, 2, 3, dtype="f32")),
        (
            {"dtype": "f16", "all": [{"m": 1, "n": 2, "k": 3, "type": "f32"}]},
            Problem.gemm(1, 2, 3, dtype="f32"),
        ),
    ],
    ids=str,
)
def test_further_columns(content, problem):
    assert read(content).problems == [problem]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("m,n,k,dtype\n1,2,3,bf16\n4,5,6", "cut short"),
        ("m,n,k,dtype\n1,2,3,bf16\n4,5,6\n", "cut short"),
        ("op,m,n,k\ngemm,1,2,3\ntrsm,4,4,\n", "trsm is not a product"),
        ("m,n,k,call\n1,2,3,gemm\n4,4,4,cublasSsyrk\n", "syrk is not a product"),
        ("m,n,k,w_type\n1,2,3,\n4,5,6,int4\n", "the type int4"),
        ("m,n,k,dtype,x_type\n1,2,3,bf16,bf16\n4,5,6,bf16,fp8\n", "columns differ"),
        ({"shapes": ["1x2x3"], "head": "4x5x6"}, "not clear"),
        ({"a": {"m": 1, "n": 2, "k": 3}, "b": {"rows": 4, "columns": 5}}, "not clear"),
        ({"m": 1, "n": 2, "k": 3, "then": [{"m": 4, "n": 5, "k": 6}]}, "inside another"),
        (
            "GemmTunableOp_BFloat16_TN,tn_2_1_3,Default,0.1\nGemmTunableOp_Half_TN,tn_4_5_6",
            "cut short",
        ),
    ],
    ids=lambda each: ascii(each)[:30],
)
def test_a_row_that_is_not_a_whole_product_is_named_as_skipped(content, reason):
    reading = read(content)
    assert reading.problems == [Problem.gemm(1, 2, 3)]
    assert [reason in skip.reason for skip in reading.skipped] == [True]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("\u64a9\u51d1\u7ee2", "utf-8"), ("ok \u2705", "utf-16"), ("Gr\u00f6\u00dfe", "cp1252")],
)
def test_a_name_stays_as_it_was_written(name, encoding):
    assert read(f"name,m,n,k\n{name},1,2,3\n".encode(encoding)).problems[0].name == name


def test_repeats_are_merged_and_their_weights_added():
    problems = read(LIST + "again,16,6144,4096,half,\nqkv,16,6144,4096,F16,0.5\n").problems
    assert [(p.name, p.weight) for p in problems] == [("qkv+again", 33.5), ("head", 1)]


def test_tokens_give_the_m_of_a_list_of_weights():
    assert read("n,k\n2,3", tokens=(1, 8)).problems == [Problem.gemm(m, 2, 3) for m in (1, 8)]


def test_what_cannot_be_tuned_is_skipped_until_dtype_replaces_it():
    content = "m,n,k,dtype,batch,scales\n1,2,3,int4\n4,5,6,fp8,2\n7,8,9,u8,1,\n1,1,1,f64\n"
    reading = read(content)
    assert reading.problems == [Problem.gemm(1, 1, 1, dtype="f64")]
    assert [skip.place for skip in reading.skipped] == ["line 2", "line 3", "line 4"]
    assert "int4" in reading.skipped[0].reason
    replaced = read(content, dtype="f16")
    assert ([p.dtype for p in replaced.problems], replaced.skipped) == (["f16"] * 4, [])


def test_an_override_reaches_only_the_problems_it_applies_to():
    content = "m,n,k,groups,dtype\n8,8,8,,fp8\n8,8,8,2,f16\n"
    assert read(content, bias=True, scales="tensor").problems == [
        Problem.gemm(8, 8, 8, dtype="e4m3", bias=True, scales="tensor"),
        Problem.experts(8, 8, 8, 2, dtype="f16"),
    ]


def test_what_is_not_read_is_noted():
    notes = "\n".join(read("m,n,k,us\n1,2,3,4\nprefill\n").notes)
    assert "columns that are not read: us" in notes
    assert "line 3 is not read" in notes


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("title\n16,4096,512\n", "line 2: no heading says which"),
        ("m,n,k\n16,4,096,512\n", "line 2: there are 4 cells under 3 headings"),
        ("m;n;k\n\n32.000;64;64\n", "line 3: m is '32.000', which may be 32 or 32000"),
        ("m,n,k\n1.5,2,3\n", "line 2: m is '1.5'; it must be a whole number"),
        ("m,n,k\n1,2,3\n0,2,3\n", "line 3: m is '0'"),
        ("m,n,k\n1,2,3\n4\n", "line 3: n is missing"),
        ("m,n,k\n1,2,3\n4;5;6\n", "line 3: m is '4;5;6'"),
        ("m,n,k\n#REF!,2,3\n", "line 2: m is '#REF!'"),
        ("m,n,k\n1,2,3000000000\n", "line 2: k is 3000000000"),
        ('m,n,k,name\n1,2,3,"open\n4,5,6,x\n', "line 2: the row cannot be split"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: two columns are named m"),
        ("m,n,k,layout\n1,2,3,NT\n", "line 2: layout nt means one thing in BLAS"),
        ("m,n,k,trans_b\n1,2,3,true\n", "line 2: transb is 'true'"),
        ("n,k\n2,3\n", "line 2: there is no m; add it, or give it with --tokens"),
        ("m,n,k,L\n1,2,3,4\n", "line 2: L is '4', which may give the batch"),
        ("m,n,k,layout_b\n1,2,3,row\n", "line 2: layout_b is 'row', which may give the layout"),
        ("m,n,k\n", "lists no shape"),
        ('[{"m": 1,\n"n" 2}]', "line 2: the JSON is malformed"),
        ('[{"m": 1, "n": 2, "k": 3, "m": 4}]', "'m' has two values"),
        ('[{"m": true, "n": 2, "k": 3}]', "entry 1: m is True"),
        ([{"m": 1, "n": 2, "k": 3}, {"rows": 1}], "entry 2: .* is not a shape"),
        ({"m": [1, 2], "n": [1], "k": 3}, "differ in length"),
        ({"colour": "red"}, "neither a model's configuration"),
        (FRAME[["us"]].to_parquet(), "no columns m, n and k"),
        (FRAME.to_parquet()[:200], "Parquet file is damaged"),
        (b"PK\x03\x04rest", "save its content as CSV"),
        (bytes(range(256)), "not text"),
        (" \n", "empty"),
        ("Dear diary", "not recognised"),
    ],
    ids=lambda each: ascii(each)[:30],
)
def test_ambiguity_is_refused_with_its_place_and_cause(content, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        read(content)


@pytest.mark.parametrize("depth", [limits.NESTING + 2, 100_000])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(TiletuneError, match="nested more than 32 deep"):
        read("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("limit", "content", "complaint"),
    [
        ("FILE_BYTES", LIST, "more than 2 bytes"),
        ("ROWS", LIST, "more than 2 lines"),
        ("ROWS", ["1x1x1"] * 3, "more than 2 rows"),
        ("ROWS", pd.concat([FRAME] * 2).to_parquet(), "more than 2 rows"),
        ("PROBLEMS", ["1x1x1", "2x1x1", "3x1x1", "never read"], "more than 2 distinct problems"),
        ("GROUPS", "1x1x1\n" * 3, "more than 2 groups"),
    ],
    ids=lambda each: ascii(each)[:30],
)
def test_limits(monkeypatch, limit, content, complaint):
    monkeypatch.setattr(limits, limit, 2)
    with pytest.raises(TiletuneError, match=complaint):
        read(content)


def test_integer_and_complex_types_go_by_their_usual_names():
    rows = ["gemm,8,8,8,torch.int8,", "gemm,8,8,8,C_64F,", "trmm,8,8,8,complex64,true"]
    assert read("\n".join(["problem,m,n,k,dtype,conj", *rows])).problems == [
        Problem.gemm(8, 8, 8, dtype="s8"),
        Problem.gemm(8, 8, 8, dtype="cf64"),
        Problem.trmm(8, 8, dtype="cf32", conj=True),
    ]


@pytest.mark.parametrize("routine", ["TRSM_left", "magma_dtrsm", "cublasStrsm_64", "cholesky"])
def test_another_routine_is_told_within_a_longer_name(routine):
    found = read(f"op,m,n,k\n{routine},8,8,8\nqkv_gemm,16,32,64\n").problems
    assert [(each.m, each.name) for each in found] == [(16, "qkv_gemm")]


def test_a_list_may_be_named_for_its_type_or_routine():
    found = read({"fp16": [[1, 8, 8]], "dgemm": ["2x8x8"], "trsm": [[3, 8, 8]]}).problems
    assert [(each.m, each.dtype) for each in found] == [(1, "f16"), (2, "f64")]


def test_a_type_in_one_row_does_not_vouch_for_the_column_in_the_next():
    with pytest.raises(TiletuneError, match="quant is 'awq'"):
        read("m,n,k,quant\n16,32,64,fp8\n16,32,128,awq\n")
