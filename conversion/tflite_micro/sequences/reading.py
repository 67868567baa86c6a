"""The decompositions, reading rules and rewrites of sequence models, gathered for `family.py`."""

from collections.abc import Mapping
from functools import partial

from bittrue.conversion.float_graph.fusing import Fuser
from bittrue.conversion.float_graph.graph import FloatGraph
from bittrue.conversion.from_torch.node_builder import Rule
from bittrue.conversion.tflite_micro.sequences import attention, constants, embedding, normalization, picks, recurrent

DECOMPOSITIONS = {
    **recurrent.DECOMPOSITIONS,
    **attention.DECOMPOSITIONS,
    **normalization.DECOMPOSITIONS,
    **embedding.DECOMPOSITIONS,
    **constants.DECOMPOSITIONS,
}
_WITH_CONSTANTS = {
    **dict.fromkeys(("add", "radd"), constants.read_addition),
    **dict.fromkeys(("masked_fill", "where"), constants.read_choice),
    **dict.fromkeys(("cat", "concat", "concatenate", "stack"), constants.read_concatenation),
}


def with_sequence_rules(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    return {
        **rules,
        **{name: partial(rule, rules[name]) for name, rule in _WITH_CONSTANTS.items()},
        **{name: partial(embedding.read_cast, rules.get(name)) for name in ("long", "int", "to", "type")},
        **dict.fromkeys(("look_up", "getitem"), embedding.read_look_up),
        "recurrence": recurrent.read_recurrence,
        "matmul": attention.read_matmul,
        "unit_rows": normalization.read_unit_rows,
    }


def rewrite_ahead_of_fusing(graph: FloatGraph) -> None:
    embedding.require_only_lookups(graph)
    embedding.fold_gains_into_tables(graph)
    normalization.fuse_normalizations(graph)
    picks.pick_ahead_of_concatenations(graph)
    recurrent.keep_only_used_states(graph)
    attention.scale_after_products(graph)
    attention.fuse_softmaxes(graph)


def rewrite_after_fusing(graph: FloatGraph) -> None:
    if constants.split_off_offsets(graph):
        Fuser(graph).run()  # a gain without its offset may fold
