import json
import logging
import sys
from datetime import datetime

import pytest

from opmesh_runtime.service.runner import LogFormatter
from tests.coordinator.harness import PATIENCE, TOKEN, Stage
from tests.support import probe


@pytest.mark.parametrize("as_json", [False, True])
def test_the_token_is_hidden_even_in_an_exception(as_json):
    lines = LogFormatter("worker")
    lines.as_json, lines.token = as_json, TOKEN
    try:
        raise ValueError(TOKEN)
    except ValueError:
        record = logging.makeLogRecord({"msg": f"a {TOKEN}\nb", "exc_info": sys.exc_info()})
    text = lines.format(record)
    assert TOKEN not in text
    assert "ValueError: <token>" in (json.loads(text)["exception"] if as_json else text)
    assert ("\n" in text) != as_json


def test_a_service_answers_probes_and_logs_only_json(tmp_path):
    with Stage(tmp_path) as stage:
        flags = ("--listen=127.0.0.1:0", "--metrics-port=0", "--log-level=debug")
        service = stage.service("coordinator", *flags, OPMESH_LOG_FORMAT="json").wait_ready()
        paths = ("healthz", "readyz", "metrics", "other")
        assert [probe(service.ready.metrics_url, path) for path in paths] == [200, 200, 200, 404]
        service.process.terminate()
        assert service.process.wait(PATIENCE) == 0
    entry, *_ = map(json.loads, service.log.splitlines())
    assert datetime.fromisoformat(entry.pop("time")).tzinfo
    assert entry.pop("message").startswith("Serving as coordinator")
    assert entry == {"level": "info", "service": "opmesh-coordinator", "task": "coordinator"}
