"""How a family, a flavour and single keys combine into a model's shape."""

from dataclasses import replace

import pytest

from torchtrain import UserError, load_config
from torchtrain.models import new_model


def shape_of(**keys):
    return load_config(overrides={f"model.{key}": value for key, value in keys.items()}).model.shape()


def test_a_name_sets_the_switches_a_flavour_the_sizes_and_a_key_beats_both():
    shape = shape_of(name="gemma3", flavor="llama3-8B", sliding_window=0, qk_norm=False)
    assert (shape.dim, shape.norm_placement, shape.rope_scaling) == (4096, "both", None)
    assert (shape.window(0), shape.qk_norm) == (None, False)
    assert shape_of(name="mistral", flavor="7B") == shape_of(flavor="mistral-7B") != shape_of(flavor="7B")
    assert shape_of(qk_norm=True) == shape_of(qk_norm="head")


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"name": "olmo2", "flavor": "qwen3-4B"}, 'flavor = "qwen3-4B" is not of model.name = "olmo2"'),
        ({"window_pattern": "SF"}, "window_pattern has no effect without a window"),
        ({"window_pattern": "SL", "sliding_window": 8}, "window_pattern.*SF"),
        ({"head_dim": 9}, "leaves RoPE 9 features"),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, "needs factor and original_max_position_embeddings"),
        ({"rope_scaling": {"factor": 4.0, "beta_fast": 8.0}}, 'type "llama3" has no beta_fast'),
    ],
)
def test_keys_that_do_not_fit_together_are_refused(keys, named):
    with pytest.raises(UserError, match=named):
        shape_of(**keys)


def test_tp_may_divide_the_kv_heads_or_be_a_multiple_of_them():
    assert shape_of(dim=96, n_heads=12, n_kv_heads=2).tensor_parallel_degrees() == [1, 2, 4, 6, 12]


def test_a_window_lowers_attentions_flops():
    full = new_model(shape_of(n_layers=3))
    windowed = new_model(replace(full.config, sliding_window=100, window_pattern="SF"))
    assert full.flops_per_token(1000) - windowed.flops_per_token(1000) == 12 * 2 * 256 * (900**2 / 2) / 1000
    assert full.flops_per_token(50) == windowed.flops_per_token(50)


def test_olmo_3s_flavour_has_the_published_yarn_except_in_an_earlier_runs_config(tmp_path):
    published = {"type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192}
    assert shape_of(flavor="olmo3-7B") == shape_of(flavor="olmo3-7B", rope_scaling=published)
    (tmp_path / "config.toml").write_text('[job]\nconfig_version = 2\n[model]\nflavor = "olmo3-7B"\n')
    assert load_config(tmp_path / "config.toml").model.shape().rope_scaling is None
