import pytest

from opmesh_runtime.base.device_spec import (
    LOCAL_TASK,
    DeviceSpec,
    host_of,
    matches,
    parse_devices,
    task_name,
)

parse = DeviceSpec.from_string
FULL = "/job:worker/replica:0/task:1/device:CPU:2"


@pytest.mark.parametrize(
    ("name", "canonical"),
    [
        ("/replica:1/task:0/cpu:0", "/replica:1/task:0/device:CPU:0"),
        ("job:worker/task:1", "/job:worker/task:1"),
        ("/task:1/job:worker/", "/job:worker/task:1"),
        (FULL, FULL),
        ("", ""),
        ("CPU:0", "/device:CPU:0"),
        ("/device:cpu:0", "/device:CPU:0"),
        ("cpu", "/device:CPU:*"),
        ("cuda:1", "/device:GPU:1"),
        ("TPU", "/device:XLA:*"),
        ("/job:*/task:*/device:GPU:*", "/device:GPU:*"),
        ("/device:*:3", "/device:*:3"),
        ("/device:COMPOSITE:0", "/device:COMPOSITE:0"),
    ],
)
def test_names_have_one_canonical_form(name, canonical):
    assert str(parse(name)) == canonical
    assert {parse(name), parse(canonical)} == {parse(name)}


def test_fields():
    assert (
        parse(FULL) == DeviceSpec("worker", 0, 1, "CPU", 2) == DeviceSpec("worker", 0, 1, "cpu", 2)
    )


def test_merging_takes_the_fields_that_the_other_sets():
    merged = parse("/task:1/cpu:0").merge(parse("/job:boo/device:GPU:0"))
    assert str(merged) == "/job:boo/task:1/device:GPU:0"
    assert parse(FULL).merge(parse("/task:0")).task == 0
    assert parse(FULL).merge(DeviceSpec()) == parse(FULL)


def test_a_part_matches_the_names_that_hold_it():
    assert all(matches(parse(part), parse(FULL)) for part in ("", "cpu", "/task:1", FULL))
    assert not any(matches(parse(part), parse(FULL)) for part in ("cpu:0", "/task:0", "/job:ps"))


@pytest.mark.parametrize(
    "name",
    [
        "worker",
        "worker:0",
        "/job:",
        "/job:1st",
        "/job:a/job:b",
        "/task",
        "/task:-1",
        "/task:one",
        "/task:\N{SUPERSCRIPT TWO}",
        "/task:0\n",
        "cpu:",
        "cpu:0:1",
        "cpu:0/gpu:0",
        "/device:FPGA:0",
        "/device:",
    ],
)
def test_a_malformed_name_shows_the_right_form(name):
    with pytest.raises(ValueError, match="/job:worker/replica:0/task:0/device:CPU:0"):
        parse(name)


@pytest.mark.parametrize("name", [0, None, b"cpu", ["cpu"]])
def test_a_name_is_a_string(name):
    with pytest.raises(TypeError, match="string"):
        parse(name)


def test_a_job_alone_means_its_first_task():
    assert task_name("/job:worker") == "/job:worker/replica:0/task:0"
    assert task_name(FULL) == "/job:worker/replica:0/task:1"
    with pytest.raises(ValueError, match="no job"):
        task_name("/task:1")


def test_the_host_of_a_device_is_its_tasks_first_cpu():
    assert host_of("/job:ps/task:3/gpu:1") == "/job:ps/replica:0/task:3/device:CPU:0"
    assert host_of("cuda:1") == f"{LOCAL_TASK}/device:CPU:0"


def test_lists_of_devices():
    assert parse_devices("cpu:2") == (("CPU", 2),)
    assert parse_devices("CPU:1, cuda,tpu:4") == (("CPU", 1), ("GPU", None), ("XLA", 4))
    assert parse_devices("") == ()


@pytest.mark.parametrize(
    "spec", ["cpu:0", "cpu:-1", "cpu:", "cpu:9999", "fpga", "gpu,cuda", "cpu,"]
)
def test_a_malformed_list_of_devices_shows_the_right_form(spec):
    with pytest.raises(ValueError, match="cpu:2"):
        parse_devices(spec)
