"""A bundle as it would be, had it come from another checkpoint. It is for tests that run no model."""

from msgspec.structs import replace

from blockdraft.bundle.folder import Bundle
from blockdraft.bundle.manifest import Origin
from blockdraft.bundle.purposes import parse_purpose, with_purposes


def as_exported(
    bundle, family, name="tuned", *, pair=(None, None), task=None, min_new_tokens=0, purpose=None, **text
):
    """`text` holds fields of `Text`, such as `prefix` and `languages`."""
    manifest = bundle.manifest
    manifest = replace(
        manifest,
        origin=Origin(name, task=task, source_language=pair[0], target_language=pair[1]),
        model=replace(manifest.model, family=family),
        rules=replace(manifest.rules, min_new_tokens=min_new_tokens),
        text=replace(manifest.text, **{"prefix": "", "languages": None} | text),
    )
    return Bundle(bundle.folder, with_purposes(manifest, bundle.folder, purpose and parse_purpose(purpose)))
