"""GPUs and drivers unlike an H100 with CUDA 13, shown with a fake driver."""

import json
import random
from dataclasses import replace

import pytest
from runs import fake_gpus, gpus_here
from typer.testing import CliRunner

import tiletune
from tiletune import Problem, TiletuneError
from tiletune.cli import app
from tiletune.codegen import nvrtc, toolchain
from tiletune.runner import libraries, rate_probe, rates
from tiletune.runner.machine import find_machine
from tiletune.space.families import FAMILIES
from tiletune.space.rules import broken_rules
from tiletune.space.target import TARGETS, Hardware

H100 = TARGETS["sm90"].typical
RUN_PROBE = rates.run_probe


@pytest.fixture
def gpus(tmp_path):
    """Gives this process fake GPUs, and an empty cache."""

    def use(*names, **settings):
        cache = {"TILETUNE_CACHE": str(tmp_path / "cache")}
        return gpus_here(fake_gpus(tmp_path, *names, **settings) | cache)

    return use


@pytest.fixture
def cuda_13(monkeypatch, tmp_path):
    """An environment in which everything is from CUDA 13."""
    versions = {"cuda-bindings": "13.0.3", "nvidia-cublas": "13.1.0", "nvidia-cuda-nvrtc": "13.0"}
    monkeypatch.setattr(libraries.metadata, "version", versions.get)
    monkeypatch.setattr(libraries.cublas, "version", lambda: "13.1.0")
    monkeypatch.setattr(nvrtc, "version", lambda: "13.0")
    nvcc = toolchain.Nvcc(tmp_path / "nvcc", "13.0.88", frozenset({80, 90}))
    monkeypatch.setattr(toolchain, "_nvcc_paths", lambda: [nvcc.path])
    monkeypatch.setattr(toolchain, "_describe_nvcc", lambda path: nvcc)
    monkeypatch.delenv(toolchain.NVCC_VARIABLE, raising=False)


def doctor():
    done = CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False)
    return done.exit_code, {row["check"]: row for row in map(json.loads, done.stdout.splitlines())}


REMEDY = (
    "pip uninstall -y nvidia-cublas nvidia-cuda-nvrtc && "
    "pip install 'cuda-toolkit[nvrtc,cublas]==12.*' 'cuda-python==12.*'"
)


def test_the_doctor_holds_each_part_against_the_driver(gpus, cuda_13):
    with gpus("H", driver=12040):
        status, rows = doctor()
    assert status == 1
    failed = {name for name, row in rows.items() if not row["ok"]}
    assert failed == {"nvcc", "nvrtc", "cublas", "bindings"}
    assert all(REMEDY in rows[name]["detail"] for name in failed - {"nvcc"})
    assert "CUDA_HOME to a CUDA 12 toolkit" in rows["nvcc"]["detail"]
    with gpus("H", driver=13000):
        assert doctor()[0] == 0


def test_a_run_gives_every_remedy_before_it_writes_anything(gpus, cuda_13, tmp_path):
    with gpus("H", driver=12080), pytest.raises(TiletuneError) as refusal:
        tiletune.tune(Problem.gemm(8, 64, 64), out=tmp_path / "out")
    said = str(refusal.value)
    assert "cuda-bindings 13.0.3, NVRTC 13.0, cuBLAS 13.1.0 are too new for the CUDA 12.8" in said
    assert REMEDY in said
    assert "cuda-nvcc=12" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"capability": 70}, "too new for an sm70 GPU.*==12"),
        ({"driver": 11080}, "update the NVIDIA driver"),
        ({"capability": 990}, "NVRTC 13.0 cannot build for sm990.*--upgrade"),
    ],
)
def test_other_mismatches_are_named(gpus, cuda_13, settings, cause):
    with gpus("G", **settings), pytest.raises(TiletuneError, match=cause):
        libraries.require_libraries(find_machine().device)


@pytest.mark.parametrize(
    ("capability", "arch", "runs"),
    [(90, "sm90", True), (103, "sm100", True), (107, "sm100", False), (130, "sm120", False)],
)
def test_an_unknown_gpu_does_not_run_its_targets_own_instructions(gpus, capability, arch, runs):
    with gpus("G", capability=capability):
        target = find_machine().target
    assert (target.arch, target.runs_arch_specific) == (arch, runs)
    family = FAMILIES["cutlass3x"]
    config, _ = family.parse({"arch": arch})
    broken = [each.message for each in broken_rules(family.rules, config, target)]
    assert any(f"cannot run on this sm{capability} GPU" in each for each in broken) != runs


def test_an_h20_is_slow_at_arithmetic_but_not_at_streaming(gpus):
    with gpus("H20", share=0.24):
        h20 = find_machine().hardware
        assert "bf16 267.6" in doctor()[1]["rates"]["detail"]
    large, thin = Problem.gemm(4096, 4096, 4096), Problem.gemm(1, 4096, 4096)
    assert h20.roofline_us(large) == pytest.approx(4 * H100.roofline_us(large))
    assert h20.roofline_us(thin) == H100.roofline_us(thin)
    family = FAMILIES["wgmma"]
    config, _ = family.parse({"tile_m": 128, "tile_n": 128, "tile_k": 64})
    assert family.predict_us(config, large, h20) > 2.5 * family.predict_us(config, large, H100)
    assert Hardware(**json.loads(h20.to_json())) == h20


def test_a_rate_is_cut_for_its_own_types_alone():
    h800 = H100.with_rates({"f16": 4096, "tf32": 1024, "f64": 4})
    types = ("bf16", "e4m3", "tf32", "f32", "f64", "cf64")
    assert [h800.flops_per_clock(each) for each in types] == [4096, 8192, 1024, 1024 / 3, 4, 4]


def test_an_h100_is_described_as_it_was_before_rates_were_measured(gpus):
    with gpus("H100", share=0.9):
        hardware = find_machine().hardware
    assert hardware == H100
    stored = {"name": "H100", "arch": "sm90", "sms": 132, "clock_mhz": 1980, "bandwidth_gbs": 3352}
    assert hardware.to_json() == json.dumps(stored | {"l2_bytes": 50 << 20})


def test_noisy_measurements_round_to_one_peak():
    noise = random.Random(0)
    for peak in (4, 256, 1024, 4096):
        assert {rates.peak_rate(peak * noise.uniform(0.6, 1.1)) for _ in range(50)} == {peak}


def test_a_model_is_measured_once_and_its_gpus_are_one_kind(gpus, tmp_path):
    def probes():
        rates._model_rates.cache_clear()  # as in a new process
        with gpus("H20#0", "H20#1", share=0.24), pytest.MonkeyPatch.context() as patch:
            probed, probe = [], rates.run_probe
            patch.setattr(rates, "run_probe", lambda gpu: probed.append(gpu) or probe(gpu))
            machine = find_machine()
        assert [each.hardware.f16_rate for each in machine.devices] == [1024, 1024]
        assert (
            machine.device.kind == replace(machine.device, hardware=replace(H100, name="H20")).kind
        )
        return len(probed)

    assert [probes(), probes()] == [1, 0]
    (file,) = (tmp_path / "cache/rates").iterdir()
    for damage in (b"", b'{"f16": 1000}', file.read_bytes().replace(b":", b":-")):
        file.write_bytes(damage)
        assert probes() == 1


@pytest.mark.slow
def test_a_failed_probe_is_reported_and_not_cached(gpus, tmp_path):
    with gpus("H"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(rates, "run_probe", RUN_PROBE)  # which finds no real GPU
        status, rows = doctor()
    assert status == 0
    assert not rows["rates"]["ok"]
    assert "Could not measure the rates of the H" in rows["rates"]["detail"]
    assert not (tmp_path / "cache/rates").exists()


@pytest.mark.slow
@pytest.mark.parametrize("arch", [arch for arch in TARGETS if rate_probe.measured_types(arch)])
def test_the_probe_has_a_kernel_for_each_type(arch):
    if TARGETS[arch].capability not in nvrtc.capabilities():
        pytest.skip(f"this NVRTC does not know {arch}")
    cubin = rate_probe.compile_probe(TARGETS[arch].capability)
    assert all(f".text.{each}\0".encode() in cubin for each in rate_probe.measured_types(arch))
