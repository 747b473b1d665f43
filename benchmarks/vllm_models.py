"""Checkpoints with random weights for vLLM, and the logits that they give in f32."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

PROMPT_LENGTHS = (1, 16, 128, 1024)
_PROMPTS_OF_EACH = 8
_BLOCK = 128


def write_checkpoint(folder: Path, settings: dict, block_fp8: bool, device: str = "cuda") -> None:
    """Writes the model, and `reference.pt`: prompts, and the f32 logits of their last tokens."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(max_position_embeddings=8192, **settings)
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.get_input_embeddings().weight.normal_()  # or all tokens would pick the same experts
        model.save_pretrained(folder, max_shard_size="1000GB")
        if hasattr(config, "num_experts"):
            model.set_experts_implementation("eager")
        model.float()
        prompts = [
            torch.randint(config.vocab_size, (n,)) for n in PROMPT_LENGTHS * _PROMPTS_OF_EACH
        ]
        logits = torch.stack([model(ids[None], logits_to_keep=1).logits[0, 0] for ids in prompts])
    if block_fp8:
        _quantize(folder)
    reference = {"prompts": [ids.tolist() for ids in prompts], "logits": logits.cpu()}
    torch.save(reference, folder / "reference.pt")


def _quantize(folder: Path) -> None:
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        n, k = weights[name].shape
        blocks = weights[name].float().view(n // _BLOCK, _BLOCK, k // _BLOCK, _BLOCK)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scales).view(n, k).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(weights, folder / "quantized", {"format": "pt"})
    (folder / "quantized").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    gates = [name.removesuffix(".weight") for name in weights if name.endswith("mlp.gate.weight")]
    config["quantization_config"] = {
        **{"quant_method": "fp8", "activation_scheme": "dynamic"},
        **{"weight_block_size": [_BLOCK, _BLOCK], "ignored_layers": ["lm_head", *gates]},
    }
    (folder / "config.json").write_text(json.dumps(config))
