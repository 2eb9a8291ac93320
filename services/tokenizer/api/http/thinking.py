"""The ways in which requests that were written for other servers ask for thinking."""

from typing import Literal

from pydantic import Field

from kvrelay.services.tokenizer.api.effort import Effort, thinking_and_effort, thinking_budget
from kvrelay.services.tokenizer.api.http.fields import Body


class ReasoningOptions(Body):
    """OpenRouter's spelling."""

    hints = ("summary",)

    enabled: bool | None = None
    effort: Effort | None = None
    max_tokens: int | None = None
    exclude: bool = Field(False, description="Leave the thinking out of the reply.")


class ThinkingOptions(Body):
    """Anthropic's spelling, which DeepSeek and GLM share."""

    neutral = {"display": ("summarized",)}
    hints = ("display", "block_binding")

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "enabled"
    budget_tokens: int | None = None

    @property
    def is_on(self) -> bool:
        return self.type != "disabled"


class EffortUpdate(Body):
    """A change of effort in the middle of a conversation."""

    effort: Effort | None = None


class ThinkingFields(Body):
    """Where two spellings disagree, the one that is declared first counts."""

    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking_budget: int | None = Field(None, description="The most tokens of thinking. -1 is no limit.")
    thinking_token_budget: int | None = Field(None, description="vLLM's name for thinking_budget.")
    thinking_budget_tokens: int | None = Field(None, description="llama.cpp's name for thinking_budget.")
    thinking: bool | ThinkingOptions | None = None
    reasoning: ReasoningOptions | None = None
    think: bool | Effort | None = Field(None, description="Ollama's spelling.")

    def switch_and_effort(self) -> tuple[bool | None, str | None]:
        reasoning = self.reasoning or _NO_REASONING
        thinking = self.thinking.is_on if isinstance(self.thinking, ThinkingOptions) else self.thinking
        switches = (self.enable_thinking, thinking, reasoning.enabled, self.think)
        efforts = (self.reasoning_effort, reasoning.effort, self.think)
        return thinking_and_effort(
            next((switch for switch in switches if isinstance(switch, bool)), None),
            next((effort for effort in efforts if isinstance(effort, str)), None),
        )

    def budget(self) -> int | None:
        thinking = self.thinking if isinstance(self.thinking, ThinkingOptions) else None
        given = {
            "thinking_budget": self.thinking_budget,
            "thinking_token_budget": self.thinking_token_budget,
            "thinking_budget_tokens": self.thinking_budget_tokens,
            "thinking.budget_tokens": thinking.budget_tokens if thinking else None,
            "reasoning.max_tokens": (self.reasoning or _NO_REASONING).max_tokens,
        }
        return next((thinking_budget(value, param) for param, value in given.items() if value is not None), None)


_NO_REASONING = ReasoningOptions.model_construct()
