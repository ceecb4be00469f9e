"""The scheduler and the page pool on their own, against a cache that notes what each slot holds."""

import itertools
import random
from unittest import mock

import pytest

from anyshard.decoder import PAGE_TOKENS
from anyshard.engine import scheduler
from anyshard.engine.commands import Prompt
from anyshard.engine.options import Options
from anyshard.engine.request import Request
from anyshard.engine.scheduler import MAX_RUNNING, Limits, Scheduler
from anyshard.spec.model_spec import GenerationRules

RULES = GenerationRules()


class Simulation:
    """A slot holds its cache key and all the tokens up to its own, so any wrong page shows when it is read."""

    def __init__(self, pages, batches=True, stages=1):
        self.scheduler = Scheduler(Limits(pages, batches, batches, True, stages, 10**9))
        self.slots, self.live, self.under_way, self.ids = {}, [], [], itertools.count()

    def submit(self, prompts, new_tokens, key="", salt=None, message_starts=()):
        call, options = next(self.ids), Options(max_new_tokens=new_tokens, cache_salt=salt)
        prompts = [Prompt(next(self.ids), each, options, False, None, False, message_starts, key) for each in prompts]
        requests = [Request(prompt, call, RULES, None, None, 10**9) for prompt in prompts]
        for request in requests:
            self.scheduler.add(request)
        self.live += requests
        return requests

    def end(self, request):
        request.outcome = "length"
        self.scheduler.remove(request)
        self.live.remove(request)

    def step(self):
        batch = self.scheduler.schedule()
        for source, target in self.scheduler.copies:
            self.slots[target] = dict(self.slots[source])
        self.scheduler.copies.clear()
        for work in filter(lambda work: work.is_wanted, batch):
            self._run(work)
        self.under_way.append(batch)
        for work in self.under_way.pop(0) if len(self.under_way) == self.scheduler.limits.stages else ():
            if work.is_wanted:
                self._advance(work)

    def _run(self, work):
        request, content = work.request, work.request.cache_key
        for place, token in enumerate(request.tokens[: work.start + work.count]):
            content, page = hash((content, token)), request.pages[place // PAGE_TOKENS]
            if place < work.start:
                assert self.slots[page.number][place % PAGE_TOKENS] == content
            else:
                assert page.users == 1 and page.parent is None
                self.slots.setdefault(page.number, {})[place % PAGE_TOKENS] = content

    def _advance(self, work):
        request = work.request
        request.under_way.remove(work)
        request.cached += work.count
        if request.cached == len(request.tokens):
            request.tokens.append(sum(request.tokens) % 2)
        self.scheduler.keep_full_pages(request)
        if len(request.tokens) == request.max_length:
            self.end(request)

    def finish(self):
        work = sum(request.max_length for request in self.live)
        for _ in range(self.scheduler.limits.stages * work):
            if self.live:
                self.step()
        assert not self.live and self.scheduler.is_idle


@pytest.mark.parametrize("seed", range(40))
def test_no_page_is_lost_or_crosses_a_key_and_every_request_ends(seed):
    rng = random.Random(seed)
    run = Simulation(pages := rng.choice([5, 8, 30]), batches=seed % 4 > 0, stages=rng.choice([1, 1, 3]))
    texts = [[0] * 70 + rng.choices([0, 1], k=150) for _ in range(3)]
    with mock.patch.object(scheduler, "MAX_RUNNING", rng.choice([2, 6, MAX_RUNNING])):
        for _ in range(25):
            prompts = [rng.choice(texts)[: rng.choice([1, 63, 64, 65, 90, 220])] for _ in range(rng.choice([1, 1, 5]))]
            run.submit(prompts, rng.choice([1, 3, 70]), rng.choice("ab"), rng.choice([None, "salt"]), (10, 75))
            for _ in range(rng.randrange(12)):
                run.step()
            if run.live and rng.random() < 0.3:
                run.end(rng.choice(run.live))
        run.finish()
    pool = run.scheduler._pool
    assert pool.available == pages
    assert sorted(pool.allocate().number for _ in range(pages)) == list(range(pages))
    assert not run.scheduler._roots


@pytest.mark.parametrize(("pages", "batches"), [(10**4, True), (40, True), (10**4, False)])
def test_a_short_call_does_not_wait_for_two_large_ones(pages, batches):
    run = Simulation(pages, batches)
    for _ in range(2):
        run.submit([[1, 2, 3]] * 128, 2000)
    for _ in range(40):
        run.step()
    assert len(run.under_way or run.scheduler._running) > 10
    (short,) = run.submit([[4]], 1)
    run.step()
    assert short.outcome
    assert batches or len(run.scheduler.schedule()) <= 2 + 8  # passes through the model


def test_a_part_of_a_page_is_reused_only_up_to_a_cut():
    run, secret = Simulation(100), list(range(100))
    run.submit([secret], 1, message_starts=(5, 70))
    run.finish()
    for known, reused in (4, 0), (5, 5), (63, 5), (64, 64), (69, 64), (70, 70), (99, 70), (100, 100):
        (probe,) = run.submit([[*secret[:known], -known]], 1)
        run.finish()
        assert probe.reused == reused
