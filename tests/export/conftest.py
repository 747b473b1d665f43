"""A run that several files export."""

import pytest
from made_up_runs import FEW_WGMMA, LAYERS, tuned_run


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    return tuned_run(tmp_path_factory.mktemp("layers"), LAYERS, "sm90", FEW_WGMMA)
