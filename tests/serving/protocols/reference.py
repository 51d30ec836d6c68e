from blockdraft import Options


def generated(site, texts, **options):
    """What the library gives, with each input's hypotheses in a run."""
    results = site.generator.generate(texts, Options(raw=True, **options))
    assert not any(result.error for result in results)
    return [each.text for result in results for each in result.hypotheses or [result]]
