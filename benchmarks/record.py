"""Record the studies on which the search is judged: a live winner and 1,000 uniform rows each.

python benchmarks/record.py [NAME...] [--out DIR]

No n and k here had a part in fitting a cost model. The problems of one name share their builds.
"""

import argparse
import tempfile
from pathlib import Path

import tiletune
from tiletune import Problem
from tiletune.studies.storage.archive import SUFFIX, load_histories, write_recording

RECORDINGS = Path(__file__).parent / "recordings"
ROWS = 1000
ARCHES = {"wgmma": "sm90", "cutlass2x": "sm80"}

gemm, experts, trmm = Problem.gemm, Problem.experts, Problem.trmm
STUDIES = {
    "wgmma-gemm": [
        *(gemm(m, 8192, 5376) for m in (1, 64, 256)),
        *(gemm(m, 9216, 3072) for m in (16, 1024)),
        *(gemm(m, 1536, 8960) for m in (128, 384)),
    ],
    "wgmma-grouped": [
        *(experts(m, 2048, 1024, 64) for m in (64, 2048, 8192)),
        *(experts(m, 2880, 2880, 16) for m in (256, 2048)),
    ],
    "wgmma-trmm": [
        trmm(1792, 4608, dtype="bf16"),
        trmm(3584, 1024, dtype="bf16"),
        trmm(1280, 1792, dtype="f64"),
        trmm(1792, 896, dtype="f64"),
    ],
    "cutlass2x-gemm": [gemm(16, 8192, 5376), gemm(128, 1536, 8960), gemm(512, 9216, 3072)],
    "cutlass2x-grouped": [
        *(experts(m, 2048, 1024, 64) for m in (128, 2048)),
        experts(512, 2880, 2880, 16),
    ],
    "cutlass2x-trmm": [trmm(1280, 1792, dtype="f64"), trmm(1792, 896, dtype="f64")],
}


def record(name: str, out: Path) -> None:
    family = name.partition("-")[0]
    options = {"arch": ARCHES[family], "family": family}
    with tempfile.TemporaryDirectory() as scratch:
        live = tiletune.tune(STUDIES[name], out=Path(scratch, "live"), require_gpu=True, **options)
        sample = tiletune.tune(
            STUDIES[name],
            out=Path(scratch, "sample"),
            sampler="random",
            trials=ROWS + 1,
            warm_start=live.out,  # its winner is the first trial
            **options,
        )
        out.mkdir(parents=True, exist_ok=True)
        write_recording(load_histories(sample.out), out / f"{name}{SUFFIX}")
    print(f"{name}: {len(sample.trials):,} trials", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(STUDIES))
    parser.add_argument("--out", type=Path, default=RECORDINGS)
    arguments = parser.parse_args()
    for each in arguments.names or STUDIES:
        record(each, arguments.out)
