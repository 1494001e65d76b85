"""Checks a batch of requests under preemption, which a test cannot bring about at will."""

import pytest

_MOST_ROUNDS = 5


def check_until_preempted(server, stages, cases, check):
    """`check` sends cases together, and asserts that every reply is right. It must pass in every round.

    Whether a KV cache runs out depends on when the requests reach its stage. So the cases are sent again, in another
    order, until each of `stages` has preempted one.
    """
    before = server.wait_until_idle()
    for _ in range(_MOST_ROUNDS):
        check(cases)
        after = server.wait_until_idle()
        spared = [stage for stage in stages if after["preemptions_total", stage] == before["preemptions_total", stage]]
        if not spared:
            return
        cases = [*cases[1:], cases[0]]
    pytest.fail(f"no request was preempted in {spared}")
