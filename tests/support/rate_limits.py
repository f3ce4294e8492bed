"""The three usual ways in which servers count requests. This module needs nothing else of the tests.

Each allows `rate` requests a second. `wait(now)` counts a request and gives 0, or gives the seconds to wait.
"""

from collections import deque


class TokenBucket:
    """It holds a second's worth of requests, and refills evenly."""

    def __init__(self, rate):
        self.rate, self.tokens, self.filled = rate, rate, 0

    def wait(self, now):
        self.tokens = min(self.rate, self.tokens + (now - self.filled) * self.rate)
        self.filled = now
        if self.tokens < 1:
            return (1 - self.tokens) / self.rate
        self.tokens -= 1
        return 0


class FixedWindow:
    """The count starts anew at each whole second."""

    def __init__(self, rate):
        self.rate, self.second, self.count = rate, None, 0

    def wait(self, now):
        if int(now) != self.second:
            self.second, self.count = int(now), 0
        if self.count >= self.rate:
            return self.second + 1 - now
        self.count += 1
        return 0


class SlidingWindow:
    """It counts the requests that it has allowed in the last second."""

    def __init__(self, rate):
        self.rate, self.allowed = rate, deque()

    def wait(self, now):
        while self.allowed and self.allowed[0] + 1 <= now:
            self.allowed.popleft()
        if len(self.allowed) >= self.rate:
            return self.allowed[0] + 1 - now
        self.allowed.append(now)
        return 0


LIMITS = {"bucket": TokenBucket, "fixed": FixedWindow, "sliding": SlidingWindow}
