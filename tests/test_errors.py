"""An option error carries its field and reason, and each interface words it."""

import pickle

import pytest

from blockdraft import Options
from blockdraft.errors import OptionError
from blockdraft.serving.protocol import to_api_error


def test_python_the_command_line_and_the_server_each_use_their_own_names(cli):
    with pytest.raises(OptionError) as caught:
        Options(min_new_tokens=9, max_new_tokens=3)
    error = pickle.loads(pickle.dumps(caught.value))  # as Ray sends it
    assert error.field == "min_new_tokens"
    assert error.reason == str(error)
    assert error.reason.startswith("min_new_tokens is above max_new_tokens.")
    said = cli("generate", "bundle", "Hi", "--min-new-tokens=9", "--max-new-tokens=3").stderr
    assert "--min-new-tokens is above --max-new-tokens." in said
    refusal = to_api_error(error)
    assert refusal.param == "min_tokens"
    assert str(refusal).startswith("`min_tokens` is above `max_tokens`.")


@pytest.mark.parametrize("value", ["--beta", "{beta}", "{", "{0!x}"])
def test_a_users_value_is_never_reworded(value):
    with pytest.raises(OptionError) as caught:
        Options(drafter=value)
    assert f"There is no `drafter` {value!r}." in str(to_api_error(caught.value))
