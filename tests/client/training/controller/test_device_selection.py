import pytest

from opmesh._tensor import scope
from opmesh._training.controller.device_selector import DeviceSelector
from opmesh._training.strategies.strategy import Strategy, options_for


class EverChanging(DeviceSelector):
    listings = 0

    def changed(self):
        return True

    def devices(self):
        self.listings += 1
        return super().devices()


@pytest.mark.parametrize("elastic", [False, True])
def test_only_a_strategy_that_can_grow_goes_on_connecting_to_new_workers(elastic):
    selector = EverChanging([scope.resolve("CPU:0")])
    strategy = Strategy(selector, options_for(True, None, elastic=elastic))
    before = selector.listings
    assert strategy.run(lambda: 1).values == [1]
    assert (selector.listings > before) == elastic
