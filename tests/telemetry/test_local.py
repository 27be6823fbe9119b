import random

from prometheus_client import REGISTRY, Counter, Histogram

from proxy.telemetry.local import LocalCounter, LocalHistogram


def samples(metric):
    [family] = metric.collect()
    kept = [sample for sample in family.samples if not sample.name.endswith("_created")]
    return sorted((each.name, sorted(each.labels.items()), each.value) for each in kept)


def test_a_counter_reports_what_the_librarys_does():
    ours = LocalCounter("twins", "A twin", ["route", "status"])
    REGISTRY.unregister(ours)
    theirs = Counter("twins", "A twin", ["route", "status"], registry=None)
    for counter in ours, theirs:
        counter.labels("/a", 200).inc()
        counter.labels("/a", "200").inc(2.5)
        counter.labels("/b", 404)
    assert samples(ours) == samples(theirs)


def test_it_reports_what_the_librarys_histogram_does():
    bounds, rng = (0.001, 0.5, 1, 300), random.Random(1)
    ours = LocalHistogram("twin_seconds", "A twin", ["stage"], bounds)
    REGISTRY.unregister(ours)
    theirs = Histogram("twin_seconds", "A twin", ["stage"], buckets=bounds, registry=None)
    for amount in [*bounds, 0, 1e9, *(rng.expovariate(1) for _ in range(200))]:
        stage = rng.choice("ab")
        ours.labels(stage).observe(amount)
        theirs.labels(stage).observe(amount)

    assert samples(ours) == samples(theirs)
