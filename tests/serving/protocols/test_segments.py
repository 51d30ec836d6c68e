"""What the model reads of a DeepL client's text, and what the client gets back, through the whole server."""

import pytest

from blockdraft.text.prompt import Prompter
from tests.serving.protocols.conftest import MAX_INPUTS
from tests.serving.protocols.reference import generated
from tests.serving.protocols.test_deepl import FIRST, HEADERS, SECOND, translate


@pytest.fixture
def sources(monkeypatch):
    """The text of every prompt that is built, those of retries included."""
    seen, build = [], Prompter.build

    def recorded(self, text, options):
        seen.append(text)
        return build(self, text, options)

    monkeypatch.setattr(Prompter, "build", recorded)
    return seen


@pytest.mark.parametrize(
    ("text", "settings", "source"),
    [
        ("I read the <label>terms</label> well.", {"tag_handling": "html"}, "I read the [terms] well."),
        ('It was sent to <x id="1"/>', {"tag_handling": "xml"}, "It was sent to 71"),
        ("Click <link>this page</link> now.", {"tag_handling": "xml"}, "Click [this page] now."),
        ("A <p>big</p> ferry.", {"tag_handling": "xml"}, "A [big] ferry."),
        ("A <p>big</p> ferry.", {"tag_handling": "html", "non_splitting_tags": "p"}, "A [big] ferry."),
        ("Open <k>the <i>gate</i></k> now.", {"tag_handling": "xml", "ignore_tags": "k,x"}, "Open 71 now."),
        ('<p onclick="if (a < b) go()">The\nferry.</p>', {"tag_handling": "html"}, "The ferry."),
    ],
)
def test_the_model_reads_the_whole_sentence_and_no_markup(site, sources, text, settings, source):
    """A stand-in is a number, since this vocabulary has no X."""
    output = translate(site, text, **settings).text
    assert sources[0].replace("(", "[").replace(")", "]") == source
    assert output.count("<") == text.count("<")


@pytest.mark.parametrize(
    ("tag_handling", "page"),
    [
        ("html", "<!doctype html>\r\n<UL><li class=a>{}<li title='a>b' >{}</ul><script>a<b. Go.</script>"),
        ("xml", '<?a b="c > d"?><!DOCTYPE e [<!ENTITY f "g">]><e>\n <É>{}</É><![CDATA[{}]]></e>'),
        ("html", '</b><p class="open>{} {}</p><![endif]><!-- '),
    ],
)
def test_markup_keeps_its_bytes_around_the_translations(site, tag_handling, page):
    translated = translate(site, page.format(FIRST, SECOND), tag_handling=tag_handling).text
    assert translated == page.format(*generated(site, [FIRST, SECOND]))


@pytest.mark.parametrize(("unit", "fields"), [("Go\n", {}), ("<p>Go", {"tag_handling": "html"})])
def test_the_limit_counts_the_segments_of_every_text_and_ends_the_work(site, sources, unit, fields):
    def post(*texts):
        return site.http.post(
            "/v2/translate", headers=HEADERS, json={"text": texts, "target_lang": "DE"} | fields
        )

    assert post(unit * (MAX_INPUTS - 1), unit).status_code == 200
    assert post(unit * MAX_INPUTS, unit).status_code == 400
    sources.clear()
    assert f"`text` has more than {MAX_INPUTS} inputs" in post(unit * 5000).json()["message"]
    assert len(sources) <= MAX_INPUTS
