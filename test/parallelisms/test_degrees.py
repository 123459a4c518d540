"""Degrees that must fit the ranks and the model."""

import pytest

from torchtrain import UserError, load_config
from torchtrain.config.degrees import ParallelismSection


def test_replicas_that_no_longer_fit_after_a_lost_node_are_lowered():
    asked = ParallelismSection(tensor_parallel_degree=2, data_parallel_replicate_degree=20)
    assert asked.fitted(160) == (asked, None)
    fitted, warning = asked.fitted(152)
    assert (fitted.data_parallel_replicate_degree, fitted.dp_size(152)) == (19, 76)
    assert "= 20 does not divide dp, which is 76, so this run uses 19" in warning


def test_the_context_degree_is_lowered_too_but_only_where_dp_is_free():
    fitted, warning = ParallelismSection(context_parallel_degree=16).fitted(56)
    assert fitted.context_parallel_degree == 14
    assert warning == "parallelism.context_parallel_degree = 16 does not divide dp, which is 56, so this run uses 14"
    with pytest.raises(UserError, match=r"context_parallel_degree = 4 does not divide dp.* Use 1, 2, 3 or 6\."):
        load_config(overrides={"parallelism.data_parallel_degree": 6, "parallelism.context_parallel_degree": 4})


def test_a_dp_that_is_set_is_never_fitted():
    with pytest.raises(UserError, match="the world size is 152 ranks"):
        ParallelismSection(data_parallel_degree=160, data_parallel_replicate_degree=20).fitted(152)
