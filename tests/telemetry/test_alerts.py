import json
import re
import shutil
import subprocess

import pytest
import yaml

from tests.harness import ROOT

RULES = ROOT / "examples/grafana/alerts.yml"
NAMES = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]

FIRST_TOKEN = 'gen_ai_server_time_to_first_token_seconds_bucket{gen_ai_request_model="m",le="%s"}'
WAIT = 'proxy_queue_wait_seconds_bucket{model="m",le="%s"}'
REQUESTS = 'proxy_model_requests_total{model="m",status="%s"}'
HEALTHY = 'proxy_worker_healthy{model="m",worker="%s"}'
REFUSALS = 'proxy_caller_refusals_total{caller="batch",limit="concurrent_requests"}'
UP, DOWN = "1+0", "0+0"
WELL = {
    'up{job="proxy"}': UP,
    HEALTHY % "a": UP,
    HEALTHY % "b": UP,
    **{REQUESTS % status: "0+1" for status in (429, 502)},
    **{REQUESTS % status: "0+50" for status in (200, 400, 499)},
    **{name % bound: "0+60" for name in (WAIT, FIRST_TOKEN) for bound in (1, 30, "+Inf")},
    'proxy_parse_failures_total{format="qwen"}': "0+0.5",
    'proxy_mcp_server_up{server="time"}': UP,
    REFUSALS: "0+0.5",
    "proxy_config_applied": UP,
    "proxy_config_restart_needed": DOWN,
}
"""Each series as its first value, and what it gains in a minute."""
FAULTS = {
    "ProxyDown": {'up{job="proxy"}': DOWN},
    "ProxyModelHasNoWorker": {HEALTHY % "a": DOWN, HEALTHY % "b": DOWN},
    "ProxyWorkerDown": {HEALTHY % "a": DOWN},
    "ProxyRequestsFailing": {REQUESTS % 502: "0+10"},
    "ProxyRequestsTurnedAway": {REQUESTS % 429: "0+20"},
    "ProxyCallerAtItsLimit": {REFUSALS: "0+2"},
    "ProxyQueueIsSlow": {WAIT % 1: "0+30"},
    "ProxyFirstTokenIsSlow": {FIRST_TOKEN % 1: "0+30"},
    "ProxyCallsAreUnreadable": {'proxy_parse_failures_total{format="qwen"}': "0+2"},
    "ProxyMcpServerDown": {'proxy_mcp_server_up{server="time"}': DOWN},
    "ProxyReloadRefused": {"proxy_config_applied": DOWN},
    "ProxyNeedsRestart": {"proxy_config_restart_needed": UP},
}


def test_the_manual_lists_the_alerts():
    assert re.findall(r"\| `(Proxy\w+)`", (ROOT / "docs/observability.md").read_text()) == NAMES


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_each_fault_fires_its_own_alert_and_no_other(tmp_path):
    def case(series, *alerts):
        firing = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "input_series": [{"series": k, "values": f"{v}x70"} for k, v in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "65m", "exp_samples": firing}],
            "interval": "1m",
        }

    cases = [case(WELL), *(case(WELL | FAULTS[name], name) for name in NAMES)]
    suite = {"rule_files": [str(RULES)], "evaluation_interval": "5m", "tests": cases}
    (tmp_path / "suite.yml").write_text(json.dumps(suite))
    command = "promtool", "test", "rules", tmp_path / "suite.yml"
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
