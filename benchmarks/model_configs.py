"""Read the default configuration of every causal language model of the installed Transformers.

    python benchmarks/model_configs.py [MODEL_TYPE ...]

Each is read with Transformers and without it. With it, the listed products must hold exactly the
model's parameters. Without it, they must be the same products. An outcome is `whole`, `partial`
(what is left out is named), `refused` or `wrong`, and any `wrong` makes the exit status 1.
"""

import json
import re
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from tiletune import TiletuneError
from tiletune.inputs import model as reader
from tiletune.inputs.reading import Choices, read_problems

MODEL_TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOWERS = re.compile(r"vision|visual|audio|image|multi_modal|pooler|whisper_encoder")
ROUTERS = re.compile(
    r"(\.router(\.layer|\.classifier)?|\.gate(\.linear)?|expert_gate|router_mlp\.out_proj)$"
)


@contextmanager
def without_transformers():
    installed, sys.modules["transformers"] = sys.modules["transformers"], None
    try:
        yield
    finally:
        sys.modules["transformers"] = installed


@contextmanager
def only_transformers():
    with mock.patch.object(reader, "KNOWN", {}):
        yield


def read(config, context=nullcontext, **choices):
    """The reading for one token, or None if the configuration is refused."""
    with tempfile.TemporaryDirectory() as folder, context():
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            return read_problems([Path(folder)], Choices((1,), **choices))
        except TiletuneError:
            return None


def products(reading):
    return {(problem, problem.weight) for problem in reading.problems}


def held_parameters(model):
    """The parameters of the Linear layers and experts, by the size of a matrix's input."""
    sizes = Counter()
    for path, module in model.named_modules(remove_duplicate=False):
        if TOWERS.search(path) or ROUTERS.search(path):
            continue
        if isinstance(module, torch.nn.Linear | Conv1D):
            k = module.nx if isinstance(module, Conv1D) else module.in_features
            sizes[k] += module.weight.numel()
        elif re.search("Experts|Mixer", kind := type(module).__name__):
            transposed = getattr(module, "is_transposed", kind.startswith("Llama4"))
            for name, weight in module.named_parameters(recurse=False):
                if weight.ndim == 3 and name != "A_log":
                    sizes[weight.shape[1 if transposed else 2]] += weight.numel()
    return sizes


def listed_parameters(reading):
    sizes = Counter()
    for p in (each for each in reading.problems if each.kind != "moe"):  # its products are listed
        sizes[p.k] += p.n * p.k * (p.groups or p.batch) * int(p.weight)
    return sizes


def judge(model_type):
    """The outcomes with Transformers and without, or None if the defaults make no model."""
    try:
        config = transformers.AutoConfig.for_model(model_type)
        saved = json.loads(config.to_json_string(use_diff=False))
        with torch.device("meta"):
            held = held_parameters(transformers.AutoModelForCausalLM.from_config(config))
    except Exception:
        return None
    full, built_in = read(saved), read(saved, without_transformers)
    if full is None:
        return "refused", "refused" if built_in is None else "wrong"
    listed = listed_parameters(full)
    first = _outcome(full, listed == held, listed <= held)
    if built_in is None:
        return first, "refused"
    if built_in.skipped:  # a layer that is skipped may have products of the same shapes
        return first, _outcome(built_in, False, set(built_in.problems) <= set(full.problems))
    return first, _outcome(built_in, products(built_in) == products(full), False)


def _outcome(reading, is_all, is_part):
    if reading.skipped:
        return "partial" if is_part else "wrong"
    return "whole" if is_all else "wrong"


def main():
    transformers.logging.set_verbosity_error()
    outcomes = {name: judge(name) for name in sys.argv[1:] or MODEL_TYPES}
    built = {name: pair for name, pair in outcomes.items() if pair}
    print(f"Transformers {transformers.__version__}: {len(built)} of {len(outcomes)} types build")
    for at, title in enumerate(("With Transformers", "Without it")):
        print(title)
        for word in ("whole", "partial", "refused", "wrong"):
            names = [name for name, pair in built.items() if pair[at] == word]
            print(f"  {word} {len(names)}: {' '.join(names) if len(names) < 60 else '...'}")
    return any("wrong" in pair for pair in built.values())


if __name__ == "__main__":
    sys.exit(main())
