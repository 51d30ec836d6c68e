"""What the docs tell a new user to run works."""

import re
import shlex
from pathlib import Path

import pytest

from blockdraft.cli import main
from blockdraft.files.input_file import InputFile
from blockdraft.training.text_files import TextFiles

ROOT = Path(__file__).parents[1]


def test_the_readmes_commands_parse_and_their_files_exist():
    commands = re.findall(r"^blockdraft (.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    files = []
    for name, *arguments in (shlex.split(command, comments=True) for command in commands):
        files += [argument for argument in arguments if argument.endswith(".txt")]
        main.commands[name].make_context(name, arguments)
    assert files
    assert all((ROOT / file).is_file() for file in files)


def test_the_example_sentences_are_enough_to_train_on():
    assert TextFiles.survey(InputFile(str(ROOT / "examples/sentences.txt")), None).held_out


@pytest.mark.real
@pytest.mark.large
def test_the_python_examples_run(capsys):
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(example, {})
    assert re.search(r"Montag.*\[-\d", capsys.readouterr().out)
