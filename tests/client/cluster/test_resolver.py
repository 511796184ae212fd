import json

import pytest

import opmesh as om

JOBS = {"worker": ["a:1", "b:1"], "ps": ["c:1"]}
WITH_CHIEF = {**JOBS, "chief": ["d:1"]}
TORCHRUN = {
    "RANK": "2",
    "WORLD_SIZE": "4",
    "LOCAL_RANK": "1",
    "MASTER_ADDR": "Head",
    "MASTER_PORT": "29500",
}


@pytest.fixture
def resolve(monkeypatch):
    def resolve(**variables):
        for name in ("TF_CONFIG", "TORCHELASTIC_USE_AGENT_STORE", *TORCHRUN):
            monkeypatch.delenv(name, raising=False)
        for name, value in variables.items():
            monkeypatch.setenv(name, value if isinstance(value, str) else json.dumps(value))
        return om.ClusterResolver.from_env()

    return resolve


def facts(resolver):
    return resolver.task_type, resolver.task_id, resolver.is_chief, resolver.num_workers


@pytest.mark.parametrize(
    ("jobs", "task", "expected", "coordinator"),
    [
        (JOBS, {"type": "worker", "index": 0}, ("worker", 0, True, 2), "a:1"),
        (JOBS, {"type": " worker", "index": "1"}, ("worker", 1, False, 2), "a:1"),
        (JOBS, {"type": "ps", "index": 0}, ("ps", 0, False, 2), "a:1"),
        (JOBS, {"type": "evaluator", "index": 0}, ("evaluator", 0, False, 2), "a:1"),
        (JOBS, None, (None, None, False, 2), "a:1"),
        (WITH_CHIEF, {"type": "worker", "index": 0}, ("worker", 0, False, 3), "d:1"),
        (WITH_CHIEF, {"type": "chief", "index": 0, "trial": "7"}, ("chief", 0, True, 3), "d:1"),
        ({"worker": {"5": "a:1"}}, {"type": "worker", "index": 5}, ("worker", 5, True, 1), "a:1"),
        ({"ps": ["c:1"]}, {"type": "ps"}, ("ps", None, False, 0), None),
    ],
)
def test_tf_config_says_who_this_is_and_wins(resolve, jobs, task, expected, coordinator):
    config = {"cluster": jobs, "launcher": {}, **({"task": task} if task else {})}
    resolver = resolve(TF_CONFIG=f"\ufeff {json.dumps(config)}\r\n", **TORCHRUN)
    assert resolver.cluster_spec == om.ClusterSpec(jobs)
    assert facts(resolver) == expected
    assert (resolver._coordinator, resolver._local_rank) == (coordinator, None)


@pytest.mark.parametrize("job", ["chief", "Chief", " CHIEF "])
@pytest.mark.parametrize("task", [{"type": "Chief", "index": 0}, {"type": "chief\t"}])
def test_the_chief_is_known_in_any_case(resolve, job, task):
    jobs = {job: ["d:1"], "Worker": JOBS["worker"], "PS": JOBS["ps"]}
    from_values = om.ClusterResolver(jobs, task["type"], task.get("index"))
    for resolver in (resolve(TF_CONFIG={"cluster": jobs, "task": task}), from_values):
        assert facts(resolver) == ("chief", 0, True, 3)
        assert resolver.cluster_spec == om.ClusterSpec(WITH_CHIEF)


def test_torchrun_says_who_this_is(resolve):
    resolver = resolve(TF_CONFIG="{}", **TORCHRUN)
    assert facts(resolver) == ("worker", 2, False, 4)
    assert (resolver._coordinator, resolver._local_rank) == ("head:29501", 1)
    resolver = resolve(**TORCHRUN | {"RANK": "0", "MASTER_ADDR": "::1"})
    assert (resolver.is_chief, resolver._coordinator) == (True, "[::1]:29501")


def test_with_no_variables_the_cluster_is_empty(resolve):
    resolver = resolve()
    assert resolver.cluster_spec.as_dict() == {}
    assert facts(resolver) == facts(om.ClusterResolver()) == (None, None, False, 0)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"TF_CONFIG": '{"cluster": '}, "TF_CONFIG.*not valid JSON"),
        ({"TF_CONFIG": {"cluster": {"worker": ["a"]}}}, "TF_CONFIG.*'a'.*no port"),
        ({"TF_CONFIG": {"cluster": ["a:1"]}}, "TF_CONFIG.*maps jobs"),
        ({"TF_CONFIG": JOBS}, "Jobs go under cluster"),
        ({"TF_CONFIG": {"cluster": JOBS, "tasks": {}}}, "Did you mean 'task'"),
        ({"TF_CONFIG": {"cluster": JOBS, "task": {"id": 0}}}, "'id' is unknown.*index"),
        ({"TF_CONFIG": {"cluster": JOBS, "task": {"index": -1}}}, "-1, which is negative"),
        ({"TF_CONFIG": {"cluster": JOBS, "task": "worker"}}, '"task" must be like'),
        ({"TF_CONFIG": {"cluster": {"chief": ["a:1", "b:1"]}}}, "only one"),
        ({"TF_CONFIG": {"cluster": {"chief": ["a:1"], "Chief": ["b:1"]}}}, "given twice"),
        ({"TF_CONFIG": {"cluster": JOBS, "task": {"type": "work er"}}}, "not a job name"),
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        (TORCHRUN | {"RANK": "4"}, "RANK: '4'.*0 to 3"),
        (TORCHRUN | {"MASTER_PORT": "65535"}, "MASTER_PORT"),
        (TORCHRUN | {"MASTER_ADDR": "head:29500"}, "MASTER_ADDR"),
    ],
)
def test_a_bad_variable_is_refused_by_name(resolve, variables, message):
    with pytest.raises(ValueError, match=message):
        resolve(**variables)
