"""What opmesh relies on in the private parts of cloudpickle."""

import io
import pickle

import cloudpickle

from opmesh_runtime.compat import pickling


def test_code_globals_looks_into_nested_code():
    assert set(pickling.code_globals((lambda: lambda: io.BytesIO).__code__)) == {"io"}


def test_only_importable_code_is_pickled_by_reference():
    assert pickling.is_pickled_by_reference(pickle.Pickler)
    assert not pickling.is_pickled_by_reference(lambda: None)


def test_a_pickle_by_value_calls_the_named_functions():
    class Local:
        def method(self):
            pass

    found = []

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            found.append(super().find_class(module, name))
            return found[-1]

    Spy(io.BytesIO(cloudpickle.dumps(Local))).load()
    for function in (pickling.make_function, pickling.set_function_state, pickling.set_class_state):
        assert function in found


def test_an_untracked_class_comes_back_as_a_new_class():
    class Local:
        size = 3

    class Apart(cloudpickle.Pickler):
        def reducer_override(self, obj):
            if obj is Local:
                return pickling.reduce_untracked_class(obj)
            return super().reducer_override(obj)

    Apart(file := io.BytesIO()).dump(Local)
    twin = pickle.loads(file.getvalue())
    assert twin is not Local and twin.size == 3


def test_a_known_class_is_not_made_again():
    made = []

    class Base:
        def __init_subclass__(cls):
            made.append(cls)

    arguments = (type, "Local", (Base,), {}, "a known class", None)
    assert pickling.find_or_make_class(*arguments) is pickling.find_or_make_class(*arguments)
    assert len(made) == 1


def test_a_function_can_be_given_other_globals_and_a_prerequisite(capsys):
    class Printed:
        def __reduce__(self):
            return print, ("first",)

    class Rebinding(cloudpickle.Pickler):
        def reducer_override(self, obj):
            reduction = super().reducer_override(obj)
            if obj is function:
                reduction = pickling.with_globals(reduction, {"io": "another"})
                pickling.add_prerequisite(reduction, Printed())
            return reduction

    def function():
        return io

    Rebinding(file := io.BytesIO()).dump(function)
    assert pickle.loads(file.getvalue())() == "another"
    assert capsys.readouterr().out == "first\n"


def test_a_class_keeps_the_first_id_that_it_is_given():
    class Local:
        pass

    pickling.track_class(Local, lambda: "the first id")
    pickling.track_class(Local, lambda: "the second id")
    data = cloudpickle.dumps(Local)
    assert b"the first id" in data and pickle.loads(data) is Local
