import random

from prometheus_client import REGISTRY, Histogram

from proxy.telemetry.histogram import LocalHistogram


def test_it_reports_what_the_librarys_histogram_does():
    bounds, rng = (0.001, 0.5, 1, 300), random.Random(1)
    ours = LocalHistogram("twin_seconds", "A twin", ["stage"], bounds)
    REGISTRY.unregister(ours)
    theirs = Histogram("twin_seconds", "A twin", ["stage"], buckets=bounds, registry=None)
    for amount in [*bounds, 0, 1e9, *(rng.expovariate(1) for _ in range(200))]:
        stage = rng.choice("ab")
        ours.labels(stage).observe(amount)
        theirs.labels(stage).observe(amount)

    def samples(histogram):
        [family] = histogram.collect()
        kept = [sample for sample in family.samples if not sample.name.endswith("_created")]
        return sorted((each.name, sorted(each.labels.items()), each.value) for each in kept)

    assert samples(ours) == samples(theirs)
