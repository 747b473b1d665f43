"""Checkpoints with random weights for vLLM, and the logits that they give in f32."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

PROMPT_LENGTHS = (1, 16, 128, 1024)
_PROMPTS_OF_EACH = 8
_BLOCK = _GROUP = 128


def write_checkpoint(folder: Path, settings: dict, weights: str, device: str = "cuda") -> None:
    """Writes the model, and `reference.pt`: prompts, and the f32 logits of their last tokens.

    `weights` is "bf16", "fp8" in blocks, or "int4". For int4 the reference has the rounded weights,
    since their error would hide a kernel's.
    """
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(max_position_embeddings=8192, **settings)
    with torch.device(device), torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.get_input_embeddings().weight.normal_()  # or all tokens would pick the same experts
        model.save_pretrained(folder, max_shard_size="1000GB")
        if hasattr(config, "num_experts"):
            model.set_experts_implementation("eager")
        model.float()
        if weights == "int4":
            _round_to_int4(model)
        prompts = [
            torch.randint(config.vocab_size, (n,)) for n in PROMPT_LENGTHS * _PROMPTS_OF_EACH
        ]
        logits = torch.stack([model(ids[None], logits_to_keep=1).logits[0, 0] for ids in prompts])
    if weights != "bf16":
        _quantize(folder, {"fp8": _to_block_fp8, "int4": _to_gptq}[weights], device)
    reference = {"prompts": [ids.tolist() for ids in prompts], "logits": logits.cpu()}
    torch.save(reference, folder / "reference.pt")


def _quantize(folder: Path, convert, device: str) -> None:
    """`convert` changes the tensors, and returns their `quantization_config`."""
    weights, config = load_file(folder / "model.safetensors", device), folder / "config.json"
    settings = json.loads(config.read_text()) | {"quantization_config": convert(weights)}
    save_file(weights, folder / "quantized", {"format": "pt"})
    (folder / "quantized").replace(folder / "model.safetensors")
    config.write_text(json.dumps(settings))


def _to_block_fp8(weights: dict) -> dict:
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        n, k = weights[name].shape
        blocks = weights[name].float().view(n // _BLOCK, _BLOCK, k // _BLOCK, _BLOCK)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        weights[name] = (blocks / scales).view(n, k).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    gates = [name.removesuffix(".weight") for name in weights if name.endswith("mlp.gate.weight")]
    return {
        **{"quant_method": "fp8", "activation_scheme": "dynamic"},
        **{"weight_block_size": [_BLOCK, _BLOCK], "ignored_layers": ["lm_head", *gates]},
    }


def _int4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes from -7 to 7 as [..., groups, 128], and their scales as [..., groups, 1]."""
    groups = weight.double().unflatten(-1, (-1, _GROUP))  # so a GPU and a CPU round alike
    scales = (groups.abs().amax(-1, keepdim=True) * (1 / 7)).bfloat16()
    return (groups / scales).round().float(), scales


def _round_to_int4(model: torch.nn.Module) -> None:
    for name, weight in model.named_parameters():
        if name.endswith(("_proj.weight", "_proj")):  # the latter are stacks of experts
            codes, scales = _int4(weight)
            weight.copy_((codes * scales).flatten(-2))


def _to_gptq(weights: dict) -> dict:
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        codes, scales = _int4(weights.pop(name))
        (n, groups, _), layer = codes.shape, name.removesuffix(".weight")
        codes = (codes.flatten(1) + 8).to(torch.uint8)
        words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
        weights[f"{layer}.qweight"] = words.t().contiguous()
        weights[f"{layer}.scales"] = scales[..., 0].t().contiguous()
        # GPTQ stores each zero point less one.
        weights[f"{layer}.qzeros"] = torch.full((groups, n // 8), 0x77777777, dtype=torch.int32)
        weights[f"{layer}.g_idx"] = torch.arange(groups * _GROUP, dtype=torch.int32) // _GROUP
    return {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": True, "desc_act": False}
