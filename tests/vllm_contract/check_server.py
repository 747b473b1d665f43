"""`vllm serve`, whose engine has a process of its own, with both variables."""

import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
from cpu_engine import LLAMA, recorded

PROMPT_TOKENS, NEW_TOKENS = 16, 4


def test_a_server_takes_the_bundle_and_records_up_to_its_last_step(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    here, socket = Path(__file__).parent, str(tmp_path / "socket")
    variables = {"TILETUNE_BUNDLE": "bundle", "TILETUNE_RECORD": "seen", "VLLM_CACHE_ROOT": "cache"}
    server = subprocess.Popen(
        [
            *(sys.executable, here / "cpu_server.py", "serve", tmp_path, "--uds", socket),
            *("--worker-cls=cpu_server.Worker", "--load-format=dummy", "--tokens-only"),
            *("--enforce-eager", "--no-async-scheduling", "--no-enable-prefix-caching"),
            *("--max-num-batched-tokens=64", "--max-num-seqs=16", "--shutdown-timeout=30"),
            '--compilation-config={"custom_ops": ["none"]}',
        ],
        cwd=tmp_path,
        env=os.environ | variables | {"PYTHONPATH": str(here.parent / "support")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    log = ""
    try:
        while "Application startup complete" not in log:
            log += (line := server.stdout.readline())
            assert line, log
        sampling = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "detokenize": False}
        with httpx.Client(transport=httpx.HTTPTransport(uds=socket, retries=5)) as client:
            answer = client.post(
                "http://localhost/inference/v1/generate",
                json={"token_ids": [1] * PROMPT_TOKENS, "sampling_params": sampling},
                timeout=60,
            )
    finally:
        server.terminate()
        log += server.communicate(timeout=60)[0]

    assert answer.is_success, f"{answer.text}\n{log}"
    assert len(answer.json()["choices"][0]["token_ids"]) == NEW_TOKENS
    assert log.count("bundle takes 9 of 9 layers") == 1
    seen = recorded(tmp_path / "seen")
    calls = {m: sum(each.weight for each in seen if each.m == m) for m in (PROMPT_TOKENS, 1)}
    assert calls == {PROMPT_TOKENS: 9, 1: 9 * (NEW_TOKENS - 1)}
