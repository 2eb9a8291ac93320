"""Settings of `kvrelay generate`."""

from dataclasses import dataclass
from typing import Any

from kvrelay.client.records import Prompt
from kvrelay.client.settings import SamplingSettings
from kvrelay.shared.errors import StartupError
from kvrelay.shared.settings import setting, within

_DEFAULT_MAX_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(SamplingSettings):
    prompt: str | None = setting(None, "The text to continue. By default, all of standard input.", positional=True)
    max_tokens: int | None = setting(
        None,
        f"The most tokens in an answer. By default {_DEFAULT_MAX_TOKENS}, or for OpenAI's batch lines their route's.",
        parse=within(0),
    )
    chat: bool = setting(False, "Send each text as a user's turn, through the chat template. --system implies it.")
    stop: str | None = setting(None, "End an answer before this text.", metavar="TEXT")
    ignore_eos: bool = setting(False, "Go on to --max-tokens, past the model's end of text.")
    input: str | None = setting(
        None, "A file of prompts, or `-`: lines of text, of JSON, or of OpenAI's batch format.", metavar="FILE"
    )
    input_format: str = setting(
        "auto", "How to read --input. `auto` tells from its name and first line.", choices=("auto", "text", "jsonl")
    )
    copy_columns: tuple[str, ...] = setting(
        (), "Columns of --input that are only copied to the answers, though named like an option.", metavar="NAME[,…]"
    )
    output: str | None = setting(None, "Where the answers to --input go, if not to standard output.", metavar="FILE")
    resume: bool = setting(False, "Keep the answers that are in --output, and run only the rest of --input.")
    concurrency: int = setting(64, "How many prompts of --input run at once.", parse=within(1, 4096))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.input and self.prompt is not None:
            raise StartupError("give a prompt or --input, not both")
        if self.output and not self.input:
            raise StartupError("--output goes with --input")
        if self.resume and not self.output:
            raise StartupError("--resume goes with --output")

    def options(self) -> dict[str, Any]:
        max_tokens = _DEFAULT_MAX_TOKENS if self.max_tokens is None else self.max_tokens
        return super().options() | {"max_tokens": max_tokens, "stop": self.stop, "ignore_eos": self.ignore_eos}

    def prompt_for(self, text: str) -> Prompt:
        """The text itself, or a conversation that ends with it."""
        if self.chat or self.system:
            return [*self.opening(), {"role": "user", "content": text}]
        return text
