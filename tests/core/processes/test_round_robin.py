import threading

from megatune_core.processes.round_robin import RoundRobin
from testkit.processes import wait_until


def test_owners_alternate_and_it_is_idle_only_once_the_last_item_has_ended():
    queues, order, go = {"many": ["a", "b", "c"], "few": ["x"]}, [], threading.Event()

    def waiting():
        return {owner: items[0] for owner, items in queues.items() if items}

    def run(owner, item):
        order.append(queues[owner].pop(0))
        if not waiting():
            go.wait()

    robin = RoundRobin("test", 1, waiting, run)
    robin.start_next()
    wait_until(lambda: len(order) == 4, "every item to start")
    assert set(order[:2]) == {"a", "x"}
    assert not robin.is_idle()
    go.set()
    wait_until(robin.is_idle, "the last item to end")
