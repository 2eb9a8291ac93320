"""Settings of `kvrelay bench`."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from kvrelay.bench.sampling import SamplingOptions
from kvrelay.client.settings import ClientSettings
from kvrelay.shared.errors import StartupError
from kvrelay.shared.request import MAX_TOP_LOGPROBS
from kvrelay.shared.settings import seconds, setting, within

WORKLOADS = ("single", "mixed", "prefill", "reuse", "shared", "agent", "handoff", "trace")

_positive = within(0.0001, kind=float)


def _base_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0 or url.query or url.fragment:
        raise ValueError("expected a URL such as http://127.0.0.1:8000/v1")
    base = text.rstrip("/").removesuffix("/completions")
    return base if url.path.strip("/") else base + "/v1"


@dataclass(frozen=True, kw_only=True)
class BenchSettings(ClientSettings):
    workload: str = setting("mixed", "The requests to send.", choices=WORKLOADS, positional=True)
    url: str | None = setting(None, "Measure this OpenAI-compatible API, and not --address.", parse=_base_url)
    model: tuple[str, ...] = setting(
        (), "The model to ask for; requests take turns among several. By default the served one.", metavar="NAME[,…]"
    )
    runs: int = setting(3, "Timed runs, each with fresh prompts. The median is reported.", parse=within(1))
    requests: int | None = setting(
        None, "How many requests a run sends: the workload's are cut short, or repeated.", parse=within(1)
    )
    concurrency: int | None = setting(None, "The most requests in flight. By default the workload's.", parse=within(1))
    rate: float | None = setting(None, "Send requests as Poisson arrivals, this many a second.", parse=_positive)
    trace: str | None = setting(None, "The JSONL file that the `trace` workload replays.", metavar="FILE")
    time_scale: float = setting(1.0, "Multiplies the trace's timestamps; 0 sends all at once.", parse=seconds)
    length_scale: float = setting(1.0, "Multiplies prompt and output lengths.", parse=within(0.0001, 1000, float))
    top_p: float = setting(1.0, "Every request's top-p. Only `mixed` is not greedy.", parse=within(0.0001, 1, float))
    repetition_penalty: float | None = setting(None, "Every request's repetition penalty.", parse=_positive)
    logprobs: int | None = setting(
        None, "Every request asks for logprobs, with this many of the best tokens.", parse=within(0, MAX_TOP_LOGPROBS)
    )
    json_schema: bool = setting(False, "Every request must follow a JSON schema, which its output cannot complete.")
    ttft_limit: float = setting(2.0, "Goodput counts requests whose first token took no more seconds…", parse=seconds)
    itl_limit: float = setting(0.1, "…and whose later tokens took no more seconds each, on average.", parse=seconds)
    request_timeout: float = setting(600.0, "Seconds after which a request counts as failed.", parse=_positive)
    prompt_seed: int | None = setting(
        None, "Repeat the prompts and arrivals of another benchmark with this seed.", parse=within(0)
    )
    json: str | None = setting(None, "Also write the report as JSON here; `-` prints only that.", metavar="FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.workload == "trace") != bool(self.trace):
            raise StartupError("the `trace` workload and --trace go together: kvrelay bench trace --trace FILE")

    def sampling_options(self) -> SamplingOptions:
        return SamplingOptions(
            top_p=self.top_p,
            repetition_penalty=self.repetition_penalty,
            logprobs=self.logprobs,
            json_schema=self.json_schema,
        )
