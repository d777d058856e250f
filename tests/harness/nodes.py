"""What the tests of several nodes share."""

from harness.rank import fails

CPU = "cpu-daemon"
GRACE_SECONDS = 3
SHORT_GRACE = ("--grace-period", GRACE_SECONDS)


def round_fails(*words, status="rank_lost"):
    """A rank's function: its next round must fail with these words."""

    def body(me):
        with fails(status, *words):
            me.group.round()

    return body
