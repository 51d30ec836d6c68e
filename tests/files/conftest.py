import pytest

from blockdraft.files.input_file import InputFile


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")

    def save(content, name="input.txt", **settings):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return InputFile(str(folder / name), **settings)

    return save
