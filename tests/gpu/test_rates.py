"""The rate probe on a real GPU. Run it with `-s` to see the figures."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tiletune.runner import rates
from tiletune.runner.device import find_device
from tiletune.runner.rate_probe import measured_types

pytestmark = pytest.mark.gpu

FULL_RATE_MODELS = ("H100", "H200", "A100")


@pytest.fixture(scope="module")
def device():
    found = find_device()
    if not measured_types(found.hardware.arch):
        pytest.skip(f"the probe has no kernels for {found.hardware.arch}")
    return found


@pytest.fixture(scope="module")
def measured(device):
    started = time.monotonic()
    found = rates.run_probe(device)
    print(f"\n{device.name}, {time.monotonic() - started:.2f} s, FLOPs per SM and clock: {found}")
    return found


def test_every_rate_is_well_inside_the_range_that_rounds_to_its_peak(measured):
    shares = {dtype: rate / rates.peak_rate(rate) for dtype, rate in measured.items()}
    assert all(0.7 < share < 1.02 for share in shares.values()), measured


def test_a_full_rate_gpu_keeps_its_nominal_description(device, measured):
    if not any(model in device.name for model in FULL_RATE_MODELS):
        pytest.skip(f"the rates of the {device.name} are not known in advance")
    peaks = {dtype: rates.peak_rate(rate) for dtype, rate in measured.items()}
    assert peaks == {dtype: device.hardware.flops_per_clock(dtype) for dtype in peaks}, measured
    assert rates.with_measured_rates(device) == device


def test_the_rates_repeat_beside_another_programs_load(device, measured):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    a = torch.randn(8192, 8192, dtype=torch.float16, device="cuda")  # reaches the power cap
    torch.mm(a, a)
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(rates.run_probe, device)
        while not beside.done():
            for _ in range(8):
                torch.mm(a, a)
            torch.cuda.synchronize()
    print(f"\nBeside other load: {beside.result()}")
    assert beside.result() == pytest.approx(measured, rel=0.05)
