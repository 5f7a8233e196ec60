from dataclasses import replace

import pytest

from transformer_spec import PRESETS, TABLE_3, Config, InputError, parameter_count, parameter_shapes


@pytest.mark.parametrize(
    ("changes", "count"),
    [
        ({}, 63_045_632),
        ({"d_k": 16}, 55_967_744),
        ({"d_k": 32}, 58_327_040),
        ({"layers": 2}, 33_644_544),
        ({"layers": 4}, 48_345_088),
        ({"layers": 8}, 77_746_176),
        ({"d_model": 256, "d_k": 32, "d_v": 32}, 26_816_512),
        ({"d_model": 1024, "d_k": 128, "d_v": 128}, 163_815_424),
        ({"d_ff": 1024}, 50_450_432),
        ({"d_ff": 4096}, 88_236_032),
        ({"d_model": 1024, "d_ff": 4096, "heads": 16, "dropout": 0.3}, 214_171_648),
    ],
)
def test_parameter_counts_of_table_3(changes, count):
    config = Config(**changes)
    assert config in [row.config for row in TABLE_3]
    assert parameter_count(config) == count


def test_the_papers_counts_need_biases_and_a_larger_vocabulary():
    def millions(c):
        biases = 3 * c.layers * (2 * c.heads * c.d_k + c.heads * c.d_v + c.d_model)
        return round((parameter_count(replace(c, vocab_size=40_960)) + biases) / 1e6)

    counted = [row for row in TABLE_3 if row.million_parameters]
    assert (len(TABLE_3), len(counted)) == (20, 11)
    assert [r.group for r in counted if millions(r.config) != r.million_parameters] == ["big"]


def test_learned_positions_add_one_table():
    extra = (
        parameter_shapes(Config(learned_positions=True)).items()
        - parameter_shapes(Config()).items()
    )
    assert extra == {("positions.table", (1024, 512))}


def test_tiny_has_under_three_million_parameters():
    assert parameter_count(PRESETS["tiny"]) == 4 * (3 * 65_536 + 2 * 65_920 + 1280) + 1_280_000


@pytest.mark.parametrize(
    "changes", [{"heads": 0}, {"layers": 1.5}, {"d_k": True}, {"dropout": 1}, {"smoothing": "0.1"}]
)
def test_a_bad_value_is_named(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        Config(**changes)
