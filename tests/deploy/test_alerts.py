import re
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
RULES_FILE = ROOT / "deploy/alerts.yml"
RULES = {
    rule["alert"]: rule for rule in yaml.safe_load(RULES_FILE.read_text())["groups"][0]["rules"]
}

# A sample a minute: `0+60x30` starts at 0 and rises by 60, 30 times.
HEALTHY = {
    "keys_file_error{}": "0x30",
    'cell_up{cell="a"}': "1x30",
    'cell_up{cell="b"}': "1x29 0",  # a failover
    'redis_full{model="m"}': "0x30",
    'workers{model="m"}': "2x30",
    'queue_depth{model="m"}': "3x30",
    'running{model="m"}': "8x30",
    'tokens_total{model="m",kind="completion"}': "0+9000x30",
    'finished_total{model="m",reason="eos_token"}': "0+97x30",
    'finished_total{model="m",reason="error"}': "0+3x30",
    'time_to_first_token_seconds_bucket{model="m",le="5.0"}': "0+99x30",
    'time_to_first_token_seconds_bucket{model="m",le="10.0"}': "0+100x30",
    'time_to_first_token_seconds_bucket{model="m",le="+Inf"}': "0+100x30",
    'refused_total{model="m",limit="queue"}': "7x30",
    'refused_total{model="m",limit="rate"}': "0+50x30",
    'failovers_total{model="m",cause="lease"}': "0x15 40x15",  # one worker, with 40 streams
    'webhooks_total{key="k",outcome="failed"}': "5x30",
    'webhooks_total{key="k",outcome="dropped"}': "0x30",
    'webhooks_pending{key="k"}': "1x30",
    # One that has scaled to zero.
    'workers{model="idle"}': "0x30",
    'queue_depth{model="idle"}': "0x30",
}
FAULTS = {
    "TokenwireUnreachable": dict.fromkeys(HEALTHY, "_"),
    "TokenwireCellDown": {'cell_up{cell="b"}': "1x25 0x5"},
    "TokenwireRedisFull": {'redis_full{model="m"}': "0x20 1x10"},
    "TokenwireNoWorkers": {'workers{model="m"}': "0x30"},
    "TokenwireStalled": {'tokens_total{model="m",kind="completion"}': "9x30"},
    "TokenwireErrors": {'finished_total{model="m",reason="error"}': "0+7x30"},
    "TokenwireSlowFirstToken": {
        'time_to_first_token_seconds_bucket{model="m",le="5.0"}': "0+90x30"
    },
    "TokenwireQueueFull": {'refused_total{model="m",limit="queue"}': "0+1x30"},
    "TokenwireWorkersLost": {'failovers_total{model="m",cause="lease"}': "0x6 1x6 2x6 3x9"},
    "TokenwireKeysFileBroken": {"keys_file_error{}": "1x30"},
    "TokenwireWebhooksFailing": {'webhooks_total{key="k",outcome="failed"}': "0+1x30"},
    "TokenwireWebhooksDropped": {'webhooks_total{key="k",outcome="dropped"}': "0x25 1x5"},
}


def case(alert, series):
    """Seen by two gateways, `series` fires `alert` and no other."""
    inputs = [
        {"series": "tokenwire_" + name.replace("{", f'{{instance="{instance}",'), "values": values}
        for name, values in series.items()
        for instance in "ab"
    ]
    firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    check = {
        "expr": 'group by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": firing,
    }
    return {
        "name": alert or "healthy",
        "interval": "1m",
        "input_series": inputs,
        "promql_expr_test": [check],
    }


@pytest.mark.needs("promtool")
def test_each_alert_fires_on_its_fault_alone(tmp_path):
    assert FAULTS.keys() == RULES.keys()
    cases = [
        case(None, HEALTHY),
        *(case(alert, HEALTHY | fault) for alert, fault in FAULTS.items()),
    ]
    (tmp_path / "cases.yml").write_text(
        yaml.safe_dump({"rule_files": [str(RULES_FILE)], "tests": cases})
    )
    for command in (
        ["check", "rules", "--lint-fatal", RULES_FILE],
        ["test", "rules", tmp_path / "cases.yml"],
    ):
        result = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_reads_real_metrics_and_has_its_advice(system):
    exposed = system.gateway.http.get("/metrics").text
    for name, rule in RULES.items():
        assert f"| `{name}` |" in (ROOT / "docs/alerts.md").read_text()
        for metric in re.findall(r"tokenwire_\w+", rule["expr"]):
            assert f"# TYPE {metric.removesuffix('_bucket')} " in exposed
