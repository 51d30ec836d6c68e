"""Files whose keys and syntax a model would translate too. They are known by their names alone."""

from blockdraft.errors import FileError
from blockdraft.files.input_file import InputFile

# A corpus is often named for its language, so .ts (Tsonga) and .arb (Arabic) are not listed.
_SUFFIXES = {
    "JSON": ".json .json5 .jsonc .ipynb .xcstrings",
    "a gettext catalogue": ".po .pot",
    "XLIFF": ".xliff .xlf .sdlxliff .mqxliff",
    "XML": ".xml .tmx .resx .resw .svg .dita .sgm .sgml .plist .stringsdict",
    "YAML": ".yaml .yml",
    "a list of keys and values": ".properties .strings .ini .toml .ftl",
    "LaTeX": ".tex .latex",
    "markup other than plain Markdown": ".rst .adoc .asciidoc .mdx .rmd .qmd",
    "a subtitle file other than SRT or WebVTT": ".ass .ssa .sbv .sub .ttml .dfxp",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}


def refuse_resource(source: InputFile) -> None:
    if source.format is None and (kind := _KINDS.get(source.suffix)):
        raise FileError(
            f"By its name, {source} is {kind}, and translating its lines would break it. "
            "Put its text in JSON Lines or CSV and name the --field, or run `blockdraft serve` and point a "
            "localisation tool at its DeepL route. To read it as plain text anyway, give --format text."
        )
