import json

import pyarrow.parquet as pq
import pytest
from input_samples import DENSE, LIST, LOG, SPARSE, read, save
from synthetic import run_synthetic
from typer.testing import CliRunner

import tiletune
from tiletune import Problem
from tiletune.cli import app
from tiletune.inputs.reading import read_problems
from tiletune.studies.tuning import run as studies


def test_shapes_prints_problems_alone_on_standard_output(tune, tmp_path):
    save(tmp_path / "list", LIST + "odd,1,2,3,int4,1\n")
    save(tmp_path / "log", LOG)
    done = tune("shapes", "list", "log", "--json")
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert (done.returncode, len(lines)) == (0, 3)
    assert lines[0] == {
        **{"problem": "gemm", "m": 16, "n": 6144, "k": 4096, "dtype": "f16", "layout": "rc"},
        **{"name": "qkv", "weight": 32},
    }
    assert "Skipped list line 4: no kernel takes the type int4" in done.stderr
    assert "gemm 1x2x3 f32 rc" in tune("shapes", "list", "--dtype", "f32").stdout
    assert tune("shapes", "list", "--problem", "trmm").returncode == 1


@pytest.fixture
def asked(monkeypatch, tmp_path):
    """Runs `tune run` up to the study, and returns its problems and its first words."""

    class Reached(Exception):
        pass

    def stop(run, remarks=()):
        raise Reached(list(run._spaces), "\n".join(remarks))

    def run(words):
        with pytest.raises(Reached) as reached:
            CliRunner().invoke(app, ["run", *words.split()], catch_exceptions=False)
        return reached.value.args

    monkeypatch.setattr(studies.Run, "execute", stop)
    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.slow
def test_a_model_gives_dense_and_grouped_problems_to_one_run(asked, tmp_path):
    save(tmp_path / "config.json", SPARSE | {"vocab_size": 1024})
    words = "--model config.json --tokens 1,16 --tp 2 --ep 2 --arch sm80"
    listed = read(SPARSE | {"vocab_size": 1024}, tokens=(1, 16), tp=2, ep=2).problems
    assert asked(words)[0] == list(listed)
    problems, remarks = asked(words.replace("sm80", "sm75"))
    assert problems == [each for each in listed if each.kind != "moe"]
    assert (
        remarks.count("Skipped")
        == remarks.count("Skipped moe: no kernel runs the layer whole")
        == 1
    )
    assert "cover 100%" in remarks
    assert asked(f"{words} --problem grouped --dtype bf16")[0] == [
        Problem.experts(m, n, k, 2) for n, k in ((384, 512), (512, 192)) for m in (2, 32)
    ]


def test_naming_wgmma_keeps_a_models_expert_layers(asked, tmp_path):
    save(tmp_path / "config.json", SPARSE)
    problems, _ = asked("--model config.json --tokens 16 --arch sm90 --problem moe --family wgmma")
    assert problems == [Problem.moe(16, 512, 192, 4, 2, dtype="f16")]


def test_what_the_target_cannot_run_is_skipped(asked, tmp_path):
    save(tmp_path / "list", "m,n,k,dtype\n16,64,64,e4m3\n16,64,64,f16\n")
    problems, remarks = asked("--shapes list --arch sm80")
    assert problems == [Problem.gemm(16, 64, 64, dtype="f16")]
    assert "Skipped gemm: no legal kernel for gemm 16x64x64 e4m3" in remarks


def test_alpha_and_beta_replace_a_files_values_only_when_given(asked, tmp_path):
    save(tmp_path / "list", "m,n,k,alpha,beta\n16,64,64,2,1\n")
    words = "--shapes list --arch sm80"
    assert asked(words)[0] == [Problem.gemm(16, 64, 64, alpha=2, beta=1)]
    assert asked(f"{words} --alpha 1 --beta 0")[0] == [Problem.gemm(16, 64, 64)]


@pytest.mark.slow
def test_a_model_of_which_only_the_head_is_left_is_no_success(tune, tmp_path):
    save(tmp_path / "fp8", DENSE | {"quantization_config": {"quant_method": "fp8"}})
    done = tune("run", "--model", "fp8", "--arch", "sm80", "--tokens", "16")
    assert done.returncode == 2
    assert "only lm_head is left" in done.stderr
    assert "cover 3.1% of the matrix arithmetic" in done.stderr
    save(tmp_path / "awq", DENSE | {"quantization_config": {"quant_method": "awq", "bits": 3}})
    assert tune("shapes", "awq").returncode == 1


def test_a_llama_is_read_without_importing_pytorch_or_transformers(tune, tmp_path):
    save(tmp_path / "config.json", DENSE)
    done = tune("shapes", "config.json", PYTHONPROFILEIMPORTTIME="1")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tiletune.inputs.model" in imported
    assert not imported & {"torch", "transformers"}


def test_counts_also_go_with_a_shape(asked, tmp_path):
    save(tmp_path / "counts", "7,1")
    problems, _ = asked("--problem grouped --shape 8x64x64 --groups 2 --expert-counts counts")
    assert problems == [Problem.experts(8, 64, 64, 2, expert_counts=[[7, 1]])]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("run", "say what to tune"),
        ("run --problem gemm --tp 2", "--tp describes a model"),
        ("run --model model --shape 1x2x3", "--shape does not go with a file"),
        ("run --model model --problem trmm", "nothing is left to tune"),
        ("run --model model --family best", "unknown family 'best'"),
        ("run --shapes absent", "absent: No such file"),
        ("shapes model --tokens 1,024", "--tokens '1,024' is malformed"),
        ("shapes model --dtype int3", "unknown dtype 'int3'"),
    ],
)
@pytest.mark.slow
def test_bad_input_gets_a_short_message(tune, tmp_path, words, complaint):
    save(tmp_path / "model", DENSE)
    done = tune(*words.split())
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr
    assert len(done.stderr.splitlines()) <= 4


def test_weights_and_counts_reach_the_table_which_is_a_list_of_shapes_itself(tmp_path):
    synthetic = Problem.experts(64, 512, 256, 4)
    recorded = Problem.experts(64, 512, 256, 4, expert_counts=[[60, 0, 3, 1]], weight=48)
    others = [Problem.trmm(256, 128, layout="ccc"), Problem.grouped([(8, 16, 32), (0, 8, 8)])]
    run_synthetic(tmp_path, [synthetic, recorded, *others], trials=4)
    rows = pq.read_table(tmp_path / "best.parquet").to_pylist()
    assert [(row["weight"], row["expert_counts"]) for row in rows[:2]] == [
        (1, None),
        (48, "[[60,0,3,1]]"),
    ]
    assert tiletune.load(tmp_path).lookup(Problem.experts(50, 512, 256, 4)) == rows[1]
    again = read_problems([tmp_path / "best.parquet"]).problems
    assert [p.to_row() for p in again] == [p.to_row() for p in (synthetic, recorded, *others)]
