"""The keys of pasted kernels, as tests/gpu/test_user_cases.py takes them."""

from tiletune.space.check import pasted


def read_pasted(text: str) -> tuple[list[dict[str, object]], str | None]:
    readings, error = pasted.read_pasted(text)
    return [reading.keys for reading in readings], error
