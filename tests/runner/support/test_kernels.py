"""The kernels that fill operands and verify results."""

import pytest

from tiletune.runner.support import kernels


@pytest.mark.parametrize("capability", [75, 90, 120])
@pytest.mark.slow
def test_the_runners_own_kernels_compile(capability):
    assert kernels.compile_support(capability).startswith(b"\x7fELF")
