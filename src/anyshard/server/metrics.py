"""The figures that Prometheus collects."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from anyshard.engine.commands import Answer, Update

_SECONDS = [0.001 * 2**power for power in range(20)]


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("anyshard_requests", "HTTP requests", ["route", "status"], registry=registry)
        self.answers = Gauge("anyshard_answers_in_progress", "Answers that wait or run", registry=registry)
        self._ended = Counter("anyshard_answers", "Answers that have ended", ["finish_reason"], registry=registry)
        self._tokens = Counter("anyshard_tokens", "Tokens of answers that have ended", ["kind"], registry=registry)
        self._first_token = Histogram(
            "anyshard_time_to_first_token_seconds", "With the wait in the queue", buckets=_SECONDS, registry=registry
        )
        self._later_tokens = Histogram(
            "anyshard_time_per_output_token_seconds", "The mean of each answer", buckets=_SECONDS, registry=registry
        )

    def count_answer(self, last: Update) -> None:
        answer = last.outcome
        if not isinstance(answer, Answer):
            self._ended.labels("error").inc()
            return
        self._ended.labels(answer.finish_reason).inc()
        self._tokens.labels("prompt").inc(answer.prompt_tokens)
        self._tokens.labels("cached").inc(answer.reused_tokens)
        self._tokens.labels("completion").inc(last.length)
        if last.timing and last.length > 0:
            self._first_token.observe(last.timing.prompt)
        if last.timing and last.length > 1:
            self._later_tokens.observe(last.timing.answer / (last.length - 1))
