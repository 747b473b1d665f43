import pytest
from input_samples import DENSE, SPARSE, read

from tiletune import TiletuneError


def recorded(counts, **options):
    problems = read(SPARSE, tokens=(10,), counts=counts, **options).problems
    assert all(bool(problem.expert_counts) == bool(problem.groups) for problem in problems)
    return next(problem.expert_counts for problem in problems if problem.has_experts)


@pytest.mark.parametrize(
    "counts",
    [
        [[9, 0, 1, 10], [5, 5, 5, 5]],
        {"rank": 0, "logical_count": [[[0, 0, 0, 0], [9, 0, 1, 10], [5, 5, 5, 5]]]},
        {"first": {"0": 9, "2": 1, "3": 10}, "second": [5, 5, 5, 5]},
        "Decode\n9 0 1 10\n\n5 5 5 5\n",
        "layer;e0;e1;e2;e3\n0;9;0;1;10\n1;5;5;5;5\n",
        ",0,1,2,3\n0,9,0,1,10\n1,5,5,5,5.0\n",
        "layer_id,expert_id,count\n0,3,10\n0,0,9\n0,2,1\n1,0,5\n1,1,5\n1,2,5\n1,3,5\n",
        "0,1,2,3\n9,0,1,10\n5,5,5,5\n",
        "1;2;3;4\n9;0;1;10\n1;2;3;4\n5;5;5;5\n",
        "layer_name,e0,e1,e2,e3,total\na,9,0,1,10,20\nb,5,5,5,5,20\n",
        "expert,first,second\n0,9,5\n1,0,5\n2,1,5\n3,10,5\n",
        "module,expert,count,share\na,0,9,.45\na,2,1,.05\na,3,10,.5\n"
        + "".join(f"b,{expert},5,.25\n" for expert in range(4)),
        {"expert_ids": [0, 1, 2, 3], "loads": [[9, 0, 1, 10], [5, 5, 5, 5]]},
        {"layer": [0] * 4 + [1] * 4, "expert": [0, 1, 2, 3] * 2, "count": [9, 0, 1, 10] + [5] * 4},
        "e3,e0,remark,e1,e2\n10,9,skewed,0,1\n5,5,even,5,5\n",
    ],
    ids=range(15),
)
def test_recorded_counts_reach_the_experts(counts):
    assert recorded(counts) == ((9, 0, 1, 10), (5, 5, 5, 5))


def test_counts_as_a_spreadsheet_saves_them():
    assert recorded("Expert;Tokens\n0;1.200\n3;7,0\nTotal;1.207\n") == ((1200, 0, 0, 7),)


def test_many_records_are_represented_by_three_from_even_to_skewed():
    chosen = recorded([[first, 1, 1, 1] for first in (9, 1, 5, 3, 7, 2, 8, 4, 6)])
    assert [counts[0] for counts in chosen] == [2, 5, 8]


def test_each_rank_of_expert_parallelism_is_a_record():
    assert recorded([9, 0, 1, 10], ep=2) == ((9, 0), (1, 10))


@pytest.mark.parametrize(
    ("config", "counts", "complaint"),
    [
        (SPARSE, [1, 2, 3], "counts 3 experts, and there are 4"),
        (SPARSE, "1,2,3,4\n1,-2,3,4\n", "line 2: a count is '-2'"),
        (SPARSE, [0, 0, 0, 0], "no expert has a count"),
        (DENSE, [1, 2], "no problem has experts"),
        (SPARSE, "expert,count\n0,1\n3,2\n0,4\n", "no column tells them apart"),
        (SPARSE, "0,1,2,3\n6,0,0,0\n", "may be counts, or the experts' numbers"),
        (SPARSE, "layer,expert,count\n0,0,1\n,3,2\n", "line 3: layer is missing"),
    ],
    ids=range(7),
)
def test_counts_that_do_not_fit_are_refused(config, counts, complaint):
    with pytest.raises(TiletuneError, match=complaint):
        read(config, counts=counts)
