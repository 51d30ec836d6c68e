"""Servers that the protocols' tests share. Each needs the key `KEY`.

They are raw, since a random model fails every check, and its source would stand whatever was asked.
"""

import pytest

from blockdraft import Options
from blockdraft.export import export_bundle
from blockdraft.serving.settings import BATCH_SIZE
from tests.servers import running
from tests.tiny import save_checkpoint

KEY, RAW = "sesame", Options(raw=True, batch_size=BATCH_SIZE)
MAX_INPUTS, MAX_BYTES = 10, 50_000
PREFIXES = {
    "translation_en_to_de": "translate English to German: ",
    "translation_en_to_fr": "translate English to French: ",
    "summarization": "summarize: ",
}


@pytest.fixture(scope="package")
def bundle(tmp_path_factory):
    """A T5 for English to German, whose checkpoint has other tasks too."""
    folder = tmp_path_factory.mktemp("tasks")
    tasks = {name: {"prefix": prefix, "max_length": 14} for name, prefix in PREFIXES.items()}
    checkpoint = save_checkpoint(folder / "checkpoint", "t5", config={"task_specific_params": tasks})
    return export_bundle(checkpoint, folder / "bundle", task="translation_en_to_de").folder


@pytest.fixture(scope="package")
def site(bundle):
    with running(bundle, options=RAW, api_key=KEY, max_inputs=MAX_INPUTS, max_body_bytes=MAX_BYTES) as site:
        yield with_key(site)


@pytest.fixture(scope="package")
def multilingual(tiny):
    with running(tiny("mbart50", max_length=14).bundle, options=RAW, api_key=KEY) as site:
        yield with_key(site)


def with_key(site):
    site.url, site.http.headers["Authorization"] = f"http://127.0.0.1:{site.port}", f"Bearer {KEY}"
    return site
