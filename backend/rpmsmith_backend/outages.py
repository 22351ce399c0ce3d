"""The delays between the attempts of a task or an action during the outage of a dependency."""

MIN_RETRY_DELAY, MAX_RETRY_DELAY = 0.5, 15


def get_retry_delay(failure_count: int) -> float:
    """Return the seconds to wait after `failure_count` consecutive attempts have failed."""
    return min(MIN_RETRY_DELAY * 2.0 ** min(failure_count - 1, 32), MAX_RETRY_DELAY)
