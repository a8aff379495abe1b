from megatune_engine.data.order import examples_at


def test_each_epoch_is_a_new_shuffle_of_every_example():
    steps = [examples_at(step, examples=10, batch_size=4, seed=1) for step in range(1, 7)]
    first, second = ([index for step in epoch for index in step] for epoch in (steps[:3], steps[3:]))
    assert [len(step) for step in steps] == [4, 4, 2] * 2
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert steps[0] != examples_at(1, examples=10, batch_size=4, seed=2)
