"""Settings of `kvrelay generate`."""

from dataclasses import dataclass

from kvrelay.client.settings import SamplingSettings
from kvrelay.shared.errors import StartupError
from kvrelay.shared.settings import setting, within


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(SamplingSettings):
    prompt: str | None = setting(None, "The text to continue. By default, all of standard input.", positional=True)
    max_tokens: int | None = setting(256, "The most tokens in an answer.", parse=within(0))
    chat: bool = setting(False, "Send each text as a user's turn, through the chat template. --system implies it.")
    stop: str | None = setting(None, "End an answer before this text.", metavar="TEXT")
    ignore_eos: bool = setting(False, "Go on to --max-tokens, past the model's end of text.")
    input: str | None = setting(
        None, "A file of prompts, or `-`: one a line, as text or JSON. The answers are JSON lines.", metavar="FILE"
    )
    input_format: str = setting(
        "auto", "How to read --input. `auto` tells from its name and first line.", choices=("auto", "text", "jsonl")
    )
    output: str | None = setting(None, "Where the answers to --input go, if not to standard output.", metavar="FILE")
    concurrency: int = setting(64, "How many prompts of --input run at once.", parse=within(1, 4096))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input and self.prompt is not None:
            raise StartupError("give a prompt or --input, not both")
        if self.output and not self.input:
            raise StartupError("--output goes with --input")
