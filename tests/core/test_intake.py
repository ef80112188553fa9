from collections import Counter
from random import Random

import pytest

from picker.core.intake import PoolView, RewriteRule
from picker.kv.keys import root_key
from picker.prompt.body import Api, parse


def test_an_exact_rewrite_beats_a_catch_all_which_beats_the_header():
    rules = [
        RewriteRule(frozenset(), (("any", 0),)),
        RewriteRule(frozenset(["m"]), (("a", 3), ("never", 0), ("b", 1))),
    ]
    view, random, headers = PoolView(rewrites=rules), Random(0), {"x-gateway-model-name-rewrite": "header"}
    drawn = Counter(view.target_model("m", headers, random) for _ in range(2000))
    assert drawn.keys() == {"a", "b"} and 1400 < drawn["a"] < 1600
    assert view.target_model("other", headers, random) == "any"
    assert PoolView().target_model("other", headers, random) == "header"


@pytest.mark.parametrize(
    ("models", "target", "adapter"),
    [
        (["base", "alias"], "base", None),
        (["base", "alias"], "alias", None),
        (["base"], "", None),
        (["base"], "just-loaded", "just-loaded"),
        ([], "anything", None),
        ([], "known", "known"),
    ],
)
def test_only_a_listed_name_shares_the_base_models_identity(models, target, adapter):
    view = PoolView(adapters=frozenset(["known"]), models=dict.fromkeys(models, "org/base"))
    parsed = parse(Api.COMPLETIONS, b'{"model": "before-the-rewrite", "prompt": [1, 2]}')
    assert view.preparation(parsed, 0, target).local(None).prompts[0].root == root_key(adapter, None)
