import itertools

import numpy as np
import pytest
import yaml

from bittrue.files import InputError
from bittrue.files.yaml_file import read_yaml
from bittrue.importer.weight_budget import Width, policy_text, weight_bytes, within_budget


def layers(count, seed):
    rng = np.random.default_rng(seed)
    return {
        f"layer{index}": [Width(bits, weight_bytes(int(size), bits), rng.random() / bits**2) for bits in (8, 4, 2, 1)]
        for index, size in enumerate(rng.integers(1, 30_000, count))
    }


def totals(widths):
    return sum(x.loss for x in widths), sum(x.size for x in widths)


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_the_best_of_all_that_fit(seed):
    choices = layers(5, seed)
    plans = sorted(map(totals, itertools.product(*choices.values())))
    sizes = sorted(size for _, size in plans)
    for budget in (sizes[0], *sizes[50::200], 10**30):
        assert totals(within_budget(choices, budget).values()) == next(x for x in plans if x[1] <= budget)


def test_128_layers_whose_every_byte_counts_the_same_fill_the_budget():
    choices = {key: [Width(x.bits, x.size, -x.size) for x in widths] for key, widths in layers(128, 0).items()}
    assert 999_000 <= totals(within_budget(choices, 1_000_000).values())[1] <= 1_000_000


def test_of_equal_losses_the_smaller_is_chosen_and_nan_never():
    widths = [Width(8, 8, 0.0), Width(4, 4, 0.0), Width(2, 2, float("nan"))]
    assert within_budget({"a": widths}, 8)["a"].bits == 4


def test_a_budget_that_nothing_fits_names_the_least_size():
    choices = {name: [Width(bits, weight_bytes(9, bits), 0) for bits in (8, 1)] for name in "ab"}
    with pytest.raises(InputError, match=r"is 3, and .* take 4 bytes"):
        within_budget(choices, 3)


@pytest.mark.parametrize("budget", [0, -1, 1e6, True, "9"])
def test_a_budget_is_a_whole_number_above_0(budget):
    with pytest.raises(InputError, match="whole number above 0"):
        within_budget(layers(1, 0), budget)


def test_names_stay_text_in_a_policy(tmp_path):
    own = {"weight_bits": 4, "shift_quantile": 0.99}
    overrides = dict.fromkeys(["0", "1.10", "1e3", "no", "null", "", "a: b #c", "größe"], own)
    (path := tmp_path / "policy.yaml").write_text(text := policy_text({"overrides": overrides}), "utf-8")
    expected = {"start_epoch": 10, "weight_bits": 8, "overrides": overrides}
    assert yaml.safe_load(text) == read_yaml(path, "policy") == expected
