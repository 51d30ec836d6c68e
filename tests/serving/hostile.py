"""Requests at ten times a limit or more, each with the status that it gets and words of its message."""

import gzip
import json
from functools import cache

from tests.servers import posted


def completion(prompt="Hi.", **fields):
    return posted("/v1/completions", {"prompt": prompt, **fields})


def deepl(text, **fields):
    body = json.dumps({"text": text, "target_lang": "DE", **fields}).encode()
    return posted("/v2/translate", gzip.compress(body), Content_Encoding="gzip")


def _get(target, header=""):
    return f"GET {target} HTTP/1.1\r\nHost: localhost\r\n{header}\r\n".encode()


@cache
def hostile(model):
    """`model` is the name of one that translates into German."""

    def asked(prompt="Hi.", **fields):
        return completion(prompt, model=model, **fields)

    return {
        "header": (_get("/health", f"X: {'a' * 330_000}\r\n"), 431, "32,768 bytes"),
        "header in one read": (_get("/health", f"X: {'a' * 40_000}\r\n"), 431, "32,768 bytes"),
        "many headers": (_get("/health", "X: a\r\n" * 55_000), 431, "32,768 bytes"),
        "URL": (_get("/" + "a" * 330_000), 431, "32,768 bytes"),
        "not HTTP": (b"\x16\x03\x01 secret\r\n\r\n", 400, "Invalid HTTP"),
        "foreign host": (posted("/v1/completions", b"{}", Host="secret.example"), 403, "--allow-host"),
        "foreign origin": (posted("/", b"{}", Origin="https://secret.example"), 403, "--allow-origin"),
        "body": (asked(" " * 10_500_000), 413, "1,048,576 bytes"),
        "compressed body": (deepl(" " * 100_000_000), 413, "1,048,576 bytes"),
        "nesting": (posted("/v1/completions", b'{"a":' * 200_000), 400, "not a JSON object"),
        "form fields": (posted("/v2/translate", b"a=&" * 300_000), 400, "1,536 fields"),
        "inputs": (asked(["Hi."] * 10_240), 400, "1024 inputs"),
        "sentences": (asked("It is late. " * 10_240, split_sentences=True), 400, "1024 inputs"),
        "samples": (asked(["Hi."] * 80, n=128, temperature=1), 400, "1024 inputs"),
        "beams": (asked(num_beams=320), 400, "at most 32"),
        "alternatives": (asked(["Hi."] * 1024, logprobs=16), 400, "4,096"),
        "alternatives of one": (asked(logprobs=160), 400, "at most 16"),
        "characters": (asked("a" * 1_000_000), 400, "200,000"),
        "characters of all outputs": (
            asked("a" * 170_000, n=128, temperature=1),
            400,
            "2,097,152 characters",
        ),
        "prefixes": (asked(["Hi."] * 1024, prefix="a" * 4000, target_prefix="a" * 4000), 400, "its prefixes"),
        "tags": (deepl("<b>" * 349_000, tag_handling="html"), 400, "20,000 tags"),
        "entities": (deepl("&lt;" * 200_000, tag_handling="xml"), 400, "20,000 tags"),
        "placeholders": (asked(["{a} b " * 20_000] * 5), 400, "10,000 placeholders"),
        "emoji": (asked("a🎉" * 100_000), 400, "10,000 placeholders and emoji"),
        "line breaks": (deepl("\n" * 200_000), 400, "20,000 sentence ends"),
        "sentence ends": (deepl("1. " * 200_000), 400, "20,000 sentence ends"),
        "sentence ends of all outputs": (asked("1. " * 1600, n=128, temperature=1), 400, "20,000 sentence"),
        "bad words": (asked(["Hi."] * 1024, bad_word=["a"] * 2560), 400, "<= 256"),
        "long bad words": (asked(["Hi."] * 1024, bad_word=["ab " * 66] * 256), 400, "8,192 characters"),
        "stops": (asked(stop=["a"] * 160), 400, "<= 16"),
        "long stop": (asked(stop="a" * 2560), 400, "<= 256"),
        "prefix": (asked(prefix="a" * 40_000), 400, "4000"),
        "target prefix": (asked(target_prefix="a" * 40_000), 400, "<= 4000"),
        "language": (asked(source_lang="a" * 1_000_000), 400, "<= 60"),
        "DeepL's language": (deepl("Hi.", source_lang="a" * 1_000_000), 400, "<= 60"),
        "most tokens": (asked(max_tokens=655_360), 400, "65,536 tokens"),
        "fewest tokens": (asked(min_tokens=10_240), 400, "1,024 tokens"),
        "block": (asked(block_size=310), 400, "<= 31"),
    }
