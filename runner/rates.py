"""Gives a GPU's description its measured tensor core rates. They are measured once, and cached.

The driver reports a GPU's multiprocessors, clock and memory bandwidth, but not that its tensor
cores were slowed at the factory. The H20 is an sm90 GPU with a quarter of the H100's rate for each
multiprocessor; the H800 and the B300 lack most of their f64 rate; GeForce cards halve f32 sums.
"""

import math
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import msgspec

from tiletune.codegen.cache import content_hash, default_cache_path
from tiletune.errors import TiletuneError
from tiletune.runner import rate_probe
from tiletune.runner.device import Device
from tiletune.system.atomic_files import replace_file
from tiletune.system.processes import ProcessGroup

TIMEOUT_S = 60.0


def with_measured_rates(device: Device) -> Device:
    """Return the device with its model's rates, or else with the reason in `rates_error`."""
    if not rate_probe.measured_types(device.hardware.arch):
        return device
    rates = _model_rates(device, _cache_file(device))
    if isinstance(rates, str):
        return replace(device, rates_error=rates)
    peaks = {dtype: peak_rate(rate) for dtype, rate in rates.items()}
    return replace(device, hardware=device.hardware.with_rates(peaks))


def unmeasured_rates(device: Device) -> str:
    """Tell the user why a GPU's rates are not known, and what is assumed instead."""
    return (
        f"Could not measure the rates of the {device.name} ({device.rates_error}). The cost model "
        f"and the roofline assume the usual ones of {device.hardware.arch}."
    )


def peak_rate(measured: float) -> int:
    """Round a measured rate to the hardware's peak, which is a power of two.

    A measurement falls short of the peak and does not exceed it, so anything from 0.56 to 1.11
    times a peak rounds to that peak. Every measurement of one model then gives the same figure.
    """
    return 1 << max(0, math.ceil(math.log2(0.9 * measured)))


def run_probe(device: Device) -> dict[str, float]:
    """Measure the rates in a child process, whatever the cache holds."""
    with closing(ProcessGroup()) as group:
        child = group.start_python(rate_probe.__name__)
        try:
            child.connection.send(device)
            if not child.connection.poll(TIMEOUT_S):
                raise TiletuneError(f"the probe gave no answer within {TIMEOUT_S:.0f} s")
            answer: dict[str, float] | str = child.connection.recv()
        except (EOFError, OSError):
            raise TiletuneError(f"the probe ended with status {child.process.wait()}") from None
        finally:
            child.stop()
    if isinstance(answer, str):
        raise TiletuneError(answer)
    return answer


def _cache_file(device: Device) -> Path:
    """Return the file that all GPUs of this model share."""
    model = f"{device.name} sm{device.capability} {device.hardware.sms}"
    key = content_hash(model, rate_probe.SOURCE.read_bytes())
    return default_cache_path() / "rates" / f"{key}.json"


@cache  # a read-only cache or a failing probe then costs one measurement for each process
def _model_rates(device: Device, file: Path) -> dict[str, float] | str:
    """Return the cached or newly measured rates, or why there are none."""
    types = set(rate_probe.measured_types(device.hardware.arch))
    with suppress(OSError, msgspec.DecodeError):
        rates = msgspec.json.decode(file.read_bytes(), type=dict[str, float])
        if rates.keys() == types and min(rates.values()) > 0:
            return rates
    try:
        rates = run_probe(device)
    except TiletuneError as error:
        return str(error)
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file, msgspec.json.encode(rates), durable=False)
    return rates
