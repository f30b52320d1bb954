"""Reading the command line, help, and the commands as functions."""

import ast
import inspect
import logging
import pickle
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import rankwise
import rankwise_tools
from rankwise_tools import calling, cli, commands, usage
from rankwise_tools.commands import COMMANDS


def said(capsys, monkeypatch, line):
    monkeypatch.setattr("sys.argv", ["rankwise", *shlex.split(line)])
    try:
        cli.main()
    except SystemExit as end:
        return end.code
    return capsys.readouterr().out


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_is_a_function_with_complete_help_and_a_valid_example(name):
    function, command = getattr(rankwise_tools, name), commands.read(name)
    named = [one.name for one in inspect.signature(function).parameters.values() if one.kind in (1, 3)]
    assert named == command.flags and {*named} <= command.described.keys()
    assert pickle.loads(pickle.dumps(function)) is function
    text = usage.help_on(command)
    assert all(re.search(rf"^  (--{flag}|{flag.upper()})  ", text, re.M) for flag in named)
    assert re.search(rf"^  {re.escape(command.usage)}  +[A-Z]", usage.overview(), re.M)
    calling._check(command, *cli.parse(command, shlex.split(COMMANDS[name][1])))


def test_the_stub_names_the_functions():
    stub = ast.parse(Path(rankwise_tools.__file__).with_suffix(".pyi").read_text())
    named = {
        f"{node.module}.{one.name}" for node in stub.body if isinstance(node, ast.ImportFrom) for one in node.names
    }
    assert {f"rankwise_tools.{function}" for function, _ in COMMANDS.values()} <= named
    assert rankwise_tools.import_ is getattr(rankwise_tools, "import")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--version", f"rankwise {rankwise.__version__}"),
        ("launch --help", r"(?s)--dataset_dir.*--output_dir.*--checkpoint "),
        ("help predict", r"(?s)Example:\n  rankwise predict .*--output_format"),
        ("trian", "Did you mean train?"),
        ("train", "needs DATA"),
        ("train nowhere", "nowhere, which does not exist"),
        ("train DATA --quik", r"Did you mean --quick\?"),
        ("train DATA --epoch 3", r"Did you mean --epochs\?"),
        ("train DATA --batch_size 3", r"Did you mean --global_batch_size\?"),
        ("train DATA --task pretrain", "chooses --task itself"),
        ("predict RUN IMAGES --out masks", r"Did you mean --output_dir\?"),
        ("check DATA --minutes 5", "check does not take --minutes"),
        ("predict RUN a.nii b.nii", "does not take b.nii"),
        ("predict RUN IMAGES --checkpoint model.pt", "RUN stands for --checkpoint"),
        ("convert SOURCE --clases Cord", r"Did you mean --classes\?"),
        ("export RUN --format torchscript --trust_code maybe", "--trust_code takes no value"),
        ("pack RUN -o x.zip", r"Did you mean --output\?"),
    ],
)
def test_what_a_line_is_told(line, expected, capsys, monkeypatch):
    assert re.search(expected, said(capsys, monkeypatch, line))


def test_values_stay_as_typed_and_a_switch_may_come_first():
    words = shlex.split(
        "--quick 2024.10 --tta false --output-dir a#b --seed -1 --loss#x=a=b --lesions met --score_seen"
    )
    flags = {"quick": True, "tta": "false", "output_dir": "a#b", "seed": "-1", "loss#x": "a=b", "lesions": "met"}
    assert cli.parse(commands.read("train"), words) == (["2024.10"], flags | {"score_seen": True})


def test_a_key_of_the_users_own_is_no_typo(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/train.yaml").write_text("epoch: 3\n")
    calling._check(commands.read("launch"), [str(tmp_path)], {"epoch": 4, "seeds": 1, "loss#seed": "@seeds"})
    with pytest.raises(rankwise.UserError, match="--epochs"):
        calling._check(commands.read("launch"), ["dynunet_ddp"], {"epoch": 4})


def test_functions_take_paths_return_results_and_leave_logging_alone(dataset, tmp_path):
    def state():
        return list(logging.root.handlers), logging.getLogger("rankwise.segmentation.plan.planner").level

    before = state()
    checked = rankwise_tools.check(
        dataset, quick=True, patch_size=np.array([16, 16, 16]), output=tmp_path / "plan.json"
    )
    assert list(checked["plan"].patch_size) == [16, 16, 16] and state() == before
    labels = dataset / "labelsTr"
    scores = rankwise_tools.score(labels, labels, cases=["case_000", "case_001"], output=tmp_path / "cases.csv")
    assert (scores.cases, scores.mean_dice, scores.dice) == (2, 1, {"organ": 1, "lesion": 1})
    assert {line["own"]["mean"] for line in rankwise_tools.compare(scores)} == {1}
    assert rankwise_tools.copy("dynunet_ddp", tmp_path / "mine") == tmp_path / "mine"
    with pytest.raises(rankwise.UserError, match=r"cannot be trained on.*no fold 7"):
        rankwise_tools.check(dataset, quick=True, fold=7)
