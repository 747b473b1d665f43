"""A merged run's bundle on a GPU, beside the results of a model that is not here."""

import json

import pytest
from fleet_runs import SMALL, fleet_run

import tiletune
from tiletune.export.bundle import export_bundle
from tiletune.runner.device import find_device
from tiletune.studies.storage.merge import merge_runs

pytestmark = pytest.mark.gpu


def test_a_bundle_for_two_models_serves_this_one_and_passes_again(tune, tmp_path):
    if (device := find_device()).capability != 90:
        pytest.skip("the kernels are for sm90")
    own = tiletune.tune(SMALL, family="wgmma", trials=2, out=tmp_path / "here", require_gpu=True)
    (kernel,), (time_us,) = own.best["kernel"], own.best["time_us"]
    # Its name sorts first, and its made-up time is the shorter.
    other = fleet_run(tmp_path / "other", "A made-up GPU", {SMALL: 0.1}, place=1, hashed=True)
    merge_runs([other, own.out], tmp_path / "fleet", print)
    bundle = export_bundle(tmp_path / "fleet")

    assert tiletune.load(tmp_path / "fleet").lookup(SMALL)["device"] == device.name
    table = tiletune.load(bundle)
    assert table.lookup(SMALL)["time_us"] == time_us
    library = table._dispatcher.library
    assert library.plan(SMALL, device.ordinal).kernel == kernel
    assert library._c.tiletune_warning(library._opened[device.ordinal]) is None

    done = tune("replay", bundle, "--remeasure", "--json", gpu=True)
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert rows, done.stderr
    assert (rows[0]["kernel"], rows[0]["recorded_us"]) == (kernel, time_us)
    assert {(row["status"], row["device"]) for row in rows} == {("ok", device.name)}
    assert rows[0]["time_us"] == pytest.approx(time_us, rel=0.5)
    assert rows[0]["speedup"] > 0
    assert done.returncode == any(row["drifted"] for row in rows)
