"""Every finding that the code can make has its words."""

import ast
from pathlib import Path

from pytest_gpubudget.model.checks import Against, Check, Finding
from pytest_gpubudget.report import sentences

PACKAGE = Path(sentences.__file__).parents[1]
NODES = [
    node
    for path in PACKAGE.rglob("*.py")
    if path.name != "sentences.py"
    for node in ast.walk(ast.parse(path.read_text()))
]
FIELDS = {*Check.__dataclass_fields__, "excess", "other", "accept", "keep", "record"}


def test_each_finding_has_a_sentence_and_gives_it_all_its_facts():
    calls = [n for n in NODES if isinstance(n, ast.Call) and ast.unparse(n.func) == "Finding"]
    literal = [call for call in calls if isinstance(call.args[0], ast.Constant)]
    assert len(literal) > 100
    for call in literal:
        template = sentences.SENTENCES[call.args[0].value]
        given = {keyword.arg for keyword in call.keywords}
        if isinstance(template, str) and None not in given:
            named = {part[1] for part in sentences._Wording(Against("2"), {}).parse(template)}
            assert named - {None} <= given | FIELDS, call.args[0].value


def test_no_sentence_is_left_over():
    assert sentences.SENTENCES.keys() <= {n.value for n in NODES if isinstance(n, ast.Constant)}


def test_a_users_text_is_no_template():
    odd = "{value} $ {0.__class__}"
    finding = Finding("unchecked", metric=odd, why=odd)
    said = sentences.message(Check("budget", "inconclusive", finding), Against("2"))
    assert said == f'The budget on metric="{odd}" cannot be checked: {odd}'
