import json

from ortgrad.cli import main


def test_lists_operators_by_domain(capsys):
    assert main(["ops"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == ["ai.onnx"]
    assert ["ai.onnx.ml"] in lines
    assert ["Floor", "zero", "gradient"] in lines


def test_a_glob_picks_operators_in_any_case(capsys):
    assert main(["ops", "tan*", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert [(e["operator"], e["status"]) for e in found] == [("Tan", "rule"), ("Tanh", "rule")]


def test_an_unknown_operator_is_an_error(capsys):
    assert main(["ops", "NoSuchThing"]) == 2
    assert "custom rule" in capsys.readouterr().err
