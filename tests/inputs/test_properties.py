import csv
import io
import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from input_samples import HEURISTICS, LATENT, SAMPLES, SPARSE, read

from tiletune import Problem, TiletuneError

extents = st.integers(1, 2**31 - 1)
samples = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("mnkx"), inner),
    max_leaves=8,
)


@pytest.fixture(autouse=True, scope="module")
def without_transformers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "transformers", None)
        yield


def assert_read_or_refused(content, **options):
    try:
        reading = read(content, **options)
    except TiletuneError as error:
        assert len(str(error)) < 600
        assert str(error).isprintable()
    else:
        assert reading.problems or reading.skipped
        assert len(set(reading.problems)) == len(reading.problems)


@given(
    sizes=st.lists(st.tuples(extents, extents, extents), min_size=1, max_size=4),
    order=st.permutations(range(3)),
    separator=st.sampled_from(",;\t|"),
    style=st.sampled_from(["{}", "{:,}", "{:.1f}", " {} ", "{:_}"]),
    title=st.sampled_from(["", "Sizes: M, N, K\n\n"]),
    upper=st.booleans(),
)
def test_a_saved_table_gives_its_shapes_and_counts(sizes, order, separator, style, title, upper):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator)
    writer.writerow([("MNK" if upper else "mnk")[at] for at in order])
    writer.writerows(
        [style.format(size[at]) for at in order] for size in [(1024, 1, 1), *sizes] * 2
    )
    problems = read(title + text.getvalue()).problems
    assert problems == list(dict.fromkeys(Problem.gemm(*size) for size in [(1024, 1, 1), *sizes]))
    assert sum(problem.weight for problem in problems) == 2 * (len(sizes) + 1)


@samples
@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
    ending=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n"]),
    case=st.sampled_from([str, str.upper, str.lower]),
)
@pytest.mark.slow
def test_encoding_line_ends_and_case_change_nothing(sample, encoding, ending, case):
    saved = (sample if "re:" in sample else case(sample)).replace("\n", ending).encode(encoding)
    assert read(saved).problems == read(sample).problems != []


@samples
@given(data=st.data())
def test_a_damaged_file_is_read_or_refused(sample, data):
    for _ in range(data.draw(st.integers(1, 3))):
        start = data.draw(st.integers(0, len(sample)))
        patch = data.draw(st.text('019-.,;"[]{}x_=\n \x00\u00b2\u0663e#', max_size=3))
        sample = sample[:start] + patch + sample[start + data.draw(st.integers(0, 9)) :]
    assert_read_or_refused(sample)


@given(st.binary(max_size=80), st.sampled_from([b"", b"PAR1", b"\xff\xfe", b"m,n,k\n", b"[{"]))
def test_any_bytes_are_read_or_refused(content, start):
    assert_read_or_refused(start + content)


@given(st.sampled_from([*LATENT, "layer_types", "moe_layers", "text_config"]), json_values)
@pytest.mark.slow
def test_any_value_in_a_model_is_read_or_refused(name, value):
    assert_read_or_refused(LATENT | {name: value})


@given(st.sampled_from([*HEURISTICS[0], "sizes", "expert_counts", "name", "bias"]), json_values)
def test_any_value_in_a_row_is_read_or_refused(name, value):
    assert_read_or_refused([HEURISTICS[0] | {name: value}])
    assert_read_or_refused(json.dumps({name: value}))


@given(json_values.map(json.dumps) | st.text("01,; \nlayer", max_size=20))
def test_any_counts_are_read_or_refused(counts):
    assert_read_or_refused(SPARSE, counts=counts)
