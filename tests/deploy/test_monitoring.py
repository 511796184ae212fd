"""The files in `monitoring/`, against a real Prometheus that scrapes a working cluster."""

import contextlib
import json
import math
import re
import subprocess
import urllib.parse
import urllib.request

import pytest
import torch
import yaml

import opmesh as om
from tests.client.training.oracle import batches, network, step
from tests.deploy.tools import ROOT, require, run
from tests.support import W0, W1, W2, eventually, metrics_page

FOLDER = ROOT / "monitoring"
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
PANELS = json.loads((FOLDER / "dashboard.json").read_text())["panels"]


@contextlib.contextmanager
def prometheus(folder, targets):
    """Yields a function that reads its HTTP API."""
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(FOLDER / "alerts.yml")],
        "scrape_configs": [{"job_name": "any", "static_configs": [{"targets": targets}]}],
    }
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    command = ["prometheus", "--config.file=config.yml", "--web.listen-address=127.0.0.1:0"]
    log, opener = folder / "log", urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path, **parameters):
        url = f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with opener.open(url) as page:
            return json.load(page)["data"]

    with log.open("w") as stderr, subprocess.Popen(command, cwd=folder, stderr=stderr) as process:
        try:
            eventually(lambda: "ready to receive" in log.read_text() or process.poll())
            assert process.poll() is None, log.read_text()
            address = eventually(lambda: re.findall(r"127\.0\.0\.1:[1-9]\d*", log.read_text()))[0]
            yield get
        finally:
            process.kill()


def test_promtool_accepts_the_configuration_and_the_rules_pass_their_tests():
    require("promtool")
    run("promtool", "check", "config", FOLDER / "prometheus.yml")
    run("promtool", "test", "rules", FOLDER / "alerts_test.yml")
    tested = (FOLDER / "alerts_test.yml").read_text()
    assert [rule["alert"] for rule in RULES if rule["alert"] not in tested] == []


def test_every_query_gives_data_and_a_killed_worker_fires_an_alert(fresh, tmp_path):
    require("prometheus", "promtool")
    queries = [target["expr"] for panel in PANELS for target in panel.get("targets", ())]
    queries = [q.replace("$namespace", ".*").replace("$__rate_interval", "1h") for q in queries]
    # An alert gives nothing while all is well, so what it selects is asked for too.
    selector = re.compile(r"\b(?:opmesh_\w+|up)\b(?:\{.*?\})?")
    queries += [each for rule in RULES for each in selector.findall(rule["expr"])]
    tasks = ("coordinator", W0, W1, W2)

    with om.local_cluster(workers=3) as cluster:
        targets = [urllib.parse.urlsplit(cluster.metrics_url(task)).netloc for task in tasks]
        with prometheus(tmp_path, targets) as get:

            def values(query):
                return [float(each["value"][1]) for each in get("query", query=query)["result"]]

            def works_until(condition):
                def attempt():
                    strategy.run(step, *handles, batch)
                    strategy.barrier()
                    assert om.to(torch.ones(2), W0).sum().item() == 2
                    return condition()

                return eventually(attempt)

            strategy, model = om.MirroredStrategy(), network()
            handles = strategy.replicate(model, torch.optim.SGD(model.parameters(), lr=0.01))
            (batch,) = strategy.distribute(batches(6))
            eventually(lambda: values("count(opmesh_build_info)") == [len(tasks)])
            assert values('ALERTS{alertstate="firing"}') == []

            cluster.kill(W2)
            with pytest.raises(om.errors.DeadlineExceededError):
                om.remote_call(_reduce_alone, target=W0)
            for name in ("OpmeshWorkerLost", "OpmeshCollectivesFailing"):
                query = f'ALERTS{{alertname="{name}", alertstate="firing"}}'
                works_until(lambda query=query: values(query))
            works_until(lambda: values('sum(opmesh_recoveries_total{cause="loss"})') == [1])

            def all_give_data():
                queries[:] = [q for q in queries if not any(map(math.isfinite, values(q)))]
                return not queries

            with contextlib.suppress(AssertionError):
                works_until(all_give_data)
            assert queries == []
            (group,) = get("rules")["groups"]
            assert {rule["health"] for rule in group["rules"]} == {"ok"}

        for task in ("coordinator", W0):
            run("promtool", "check", "metrics", input=metrics_page(cluster, task))


def _reduce_alone():
    om.collective.all_reduce(torch.ones(1), group_size=2, group_key=1, instance_key=1, timeout=0.1)
