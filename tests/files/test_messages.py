"""What `generate` says on standard error, and what it makes of warnings."""

import pytest

from tests.tiny import save_checkpoint

TABLE = 'id,text\n1,"open\n2,*\n'


def test_the_readers_warnings_are_counted_and_fail_under_strict(cli, tiny):
    command = "generate", tiny("bart", max_length=7).bundle, "--field=text"
    lenient, strict = (cli(*command, *flags, stdin=TABLE) for flags in ([], ["--strict"]))
    assert lenient.exit_code == 0
    assert "1 warning (input: 1), 0 failed." in lenient.stderr
    assert strict.exit_code == 1
    assert "1 warning (input: 1), 1 failed." in strict.stderr
    assert strict.stdout.splitlines()[1:] == ['1,"""open",', "2,*,*"]


@pytest.mark.parametrize(("flags", "notes"), [([], 1), (["--num-beams=2"], 0), (["--temperature=1"], 0)])
def test_a_checkpoints_beams_are_noted_unless_a_search_is_asked_for(cli, tiny, flags, notes):
    done = cli("generate", tiny("bart", max_length=7, num_beams=3).bundle, "One.", "Two.", *flags)
    assert done.stderr.count("asks for 3 beams") == notes


@pytest.mark.large
def test_beams_are_noted_once_on_first_use_too(cli, tmp_path, capfd):
    checkpoint = save_checkpoint(tmp_path / "checkpoint", "bart", max_length=7, num_beams=3)
    for _ in range(2):
        assert (cli("generate", checkpoint, "One.").stderr + capfd.readouterr().err).count("3 beams") == 1


def test_only_a_single_argument_keeps_its_line_breaks(cli, tiny):
    command = "generate", tiny("bart", max_length=7).bundle
    assert cli(*command, "*\n\n+").stdout == "*\n\n+\n"
    assert cli(*command, "*\n+", "*").stdout == "* +\n*\n"
