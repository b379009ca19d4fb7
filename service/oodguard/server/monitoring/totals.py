"""Several processes' metrics, added up as if they were one's."""

from collections.abc import Iterable

from prometheus_client import Metric
from prometheus_client.samples import Sample

# A sum of times means nothing, so the first process gives these.
TIMES = ("_created", "_start_time_seconds")


class Totals:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        totals: dict[str, Metric] = {}
        series: dict[str, dict[object, Sample]] = {}
        for family in self._families:
            if family.name not in totals:
                totals[family.name] = Metric(family.name, family.documentation, family.type)
            seen = series.setdefault(family.name, {})
            for sample in family.samples:
                key = (sample.name, *sample.labels.items())
                if key not in seen:
                    seen[key] = sample
                elif not sample.name.endswith(TIMES):
                    seen[key] = sample._replace(value=seen[key].value + sample.value)
        for name, total in totals.items():
            total.samples = list(series[name].values())
        return list(totals.values())
