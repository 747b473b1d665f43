"""Relates the unknown keys of a batch line to the keys that the line leaves out.

A batch often comes from another program, with columns of its own such as `id` or `time_us`. Those
are harmless. `num_stages` is not: the verdict would be about the default number of stages.
"""

import re
from collections.abc import Callable
from difflib import get_close_matches

# Other names that can mean only one key, in lower case and without underscores.
_ALIASES = {
    r"(num|n|k|pipeline|numpipeline)?stages|(num|n)stage|stagecount": "stages",
    r"(tile|threadblock|tb|cta|block)(shape|tile)(mnk)?|threadblock": "tile",
    r"(?:tile|threadblock|tb|cta|block)(?:size)?([mnk])": r"tile_\1",
    r"(warp|cluster)(?:shape|tile)(?:mnk)?": r"\1",
    r"(instruction|instr|inst)shape": "instruction",
    r"(?:instruction|instr|inst)([mnk])": r"instruction_\1",
    r"k?align(?:ment)?([abc])": r"align_\1",
    r"(?:element|dtype|type)([abc]|acc)(?:um|umulator)?": r"dtype_\1",
    r"layout([abc])": r"layout_\1",
    r"(kernel|mainloop)schedule": "schedule",
    r"(tile|warp|instruction|cluster|dtype|arch|schedule|m|n|k)": r"\1",
}
# Words that other programs use for the first word of one of our keys.
_SYNONYMS = {
    "stages": "stage pipeline depth buffer buffers",
    "tile": "block threadblock tb cta bm bn bk",
    "warp": "warps wm wn wk threads",
    "instruction": "inst instr mma",
    "cluster": "cga ctas",
    "align": "alignment aligned vector vec access",
    "dtype": "type element elem datatype precision acc accum accumulator",
    "layout": "major trans transa transb transpose transposed",
    "arch": "architecture sm cc gpu capability target",
    "op": "opclass opcode",
    "schedule": "mainloop",
    "epilogue": "epi",
    "problem": "operation routine",
    "split": "splitk slices",
    "stream": "streamk",
    "fill": "uplo",
}
# Words that mark a column as a label or a result, whatever number or word it holds.
_LABEL = re.compile(
    r"id|idx|index|line|row|no|number|seed|rank|trial|run|case|name|label|tag|note|comment|source"
    r"|time|us|ms|[gt]flops|bytes|score|weight|priority"
)


def usual_name(key: str) -> str:
    """Return our name for a key such as `num_stages` or `ThreadblockShape`, or else the key."""
    for pattern, ours in _ALIASES.items():
        if found := re.fullmatch(pattern, key.lower().replace("_", "")):
            return found.expand(ours)
    return key


def could_mean(stray: str, value: object, key: str, resembles: Callable[[str], bool]) -> bool:
    """Whether the name or the value of the unknown key `stray` suggests that it stands for `key`.

    Args:
        resembles: Whether a value, in lower case, looks like one of `key`'s.
    """
    if str(value).startswith("{"):  # a configuration nested in the line, or quoted in it
        names = re.findall(r"""["'](\w+)["']\s*:""", str(value))
        stray, value = " ".join([stray, *names]), ""
    elif names := re.findall(r"(\w+)=\w", str(value)[:2000]):  # or as KEY=VALUE words
        stray = " ".join([stray, *(name for name in names if not _LABEL.fullmatch(stray))])
    elif re.fullmatch(r"[ABCabc]", stray):  # the profiler's operands, such as `f16:row`
        value = str(value).partition(":")[0]
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stray).lower())
    text, stem = str(value).strip().lower(), key.split("_")[0]
    if stem == "has":  # `source` may as well say where the line came from
        return key.removeprefix("has_") in words and text in ("true", "false", "0", "1")
    if len(stem) == 1:
        return words in ([stem], ["problem", stem], ["size", stem]) or (
            bool({"problem", "size", "shape", "mnk"} & set(words)) and resembles(text)
        )
    if len(stem) > 3 and stem in "".join(words):
        return True
    if len(stem) > 4 and get_close_matches(stem, words[:50], cutoff=0.82):  # a misspelling
        return True
    if {stem, *_SYNONYMS.get(stem, "").split()} & set(words):
        return True
    return resembles(text) and not any(map(_LABEL.fullmatch, words))
