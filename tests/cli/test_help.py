import re
from dataclasses import fields

import click
import pytest

from blockdraft import Options
from blockdraft.cli import main


@pytest.mark.parametrize("name", main.commands)
def test_each_flag_is_listed_once_and_described_in_a_sentence(cli, name):
    shown = cli(name, "--help").stdout
    assert len(main.commands[name].params) < 6 or "\nCommon options:\n" in shown
    for option in main.commands[name].params:
        if isinstance(option, click.Option) and not option.hidden:
            assert len(re.findall(rf"^  (?:-\w, )?{option.opts[-1]} ", shown, re.MULTILINE)) == 1
            assert re.fullmatch(r"[A-Z]\w+ [^{]+\.", option.help), option.name


def test_every_command_is_listed_with_its_whole_summary(cli):
    shown = " ".join(cli("--help").stdout.split())
    for name, command in main.commands.items():
        summary = " ".join(command.help.split()).split(". ")[0]
        assert f" {name} {summary}. " in shown


def test_every_option_has_a_flag():
    flags = {flag.name for name in ("generate", "transcribe") for flag in main.commands[name].params}
    assert {field.name for field in fields(Options)} <= flags


@pytest.mark.parametrize(("name", "size"), [("generate", 8), ("serve", 32), ("bench", 1)])
def test_a_command_states_its_own_batch_size(cli, name, size):
    assert f"inputs together. The default is {size}." in " ".join(cli(name, "--help").stdout.split())
