import json
import re
import subprocess
from pathlib import Path

import yaml

from tests.support.pictures import flat
from tests.support.processes import ROOT, background, free_port, get_json, wait_until

PROMETHEUS = ROOT / "docker" / "prometheus"
DASHBOARD = json.loads((ROOT / "docker/grafana/dashboards/oodguard.json").read_text())


def test_each_alert_fires_for_its_own_cause(program):
    cases = Path(__file__).with_name("alert_cases.yml")
    subprocess.run(
        [program("promtool"), "check", "config", PROMETHEUS / "prometheus.yml"], check=True
    )
    subprocess.run([program("promtool"), "test", "rules", cases], check=True)
    alerts = re.findall(r"alert: (\w+)", (PROMETHEUS / "alerts.yml").read_text())
    assert set(alerts) == set(re.findall(r'alertname="(\w+)"', cases.read_text()))


def test_the_dashboard_and_the_alerts_find_their_data_in_a_real_prometheus(
    program, server, tmp_path
):
    config = yaml.safe_load((PROMETHEUS / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(PROMETHEUS / name) for name in config["rule_files"]]
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def has_numbers(query):
        server.predict(flat(10)), server.predict(flat(250))
        answer = get_json(f"http://{address}/api/v1/query", query=query)
        values = [each["value"][1] for each in answer["data"]["result"]] if answer else []
        return values and "NaN" not in values

    queries = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
    selectors = re.findall(r"oodguard_\w+(?:\{.*?\})?", (PROMETHEUS / "alerts.yml").read_text())
    # Debian's build has other defaults for both paths.
    paths = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with background(program("prometheus"), *paths, f"--web.listen-address={address}", cwd=tmp_path):
        for query in queries + selectors:
            query = query.replace("$__rate_interval", "1m")
            wait_until(lambda query=query: has_numbers(query), what=query)


def test_the_panels_use_the_provisioned_data_source():
    provisioned = ROOT / "docker/grafana/provisioning/datasources/prometheus.yml"
    [source] = yaml.safe_load(provisioned.read_text())["datasources"]
    assert {panel["datasource"]["uid"] for panel in DASHBOARD["panels"]} == {source["uid"]}
